package main

import (
	"fmt"
	"strings"
	"text/tabwriter"
)

// printTable prints rows of cells that are separated by tabs, in aligned columns.
func (o *output) printTable(rows []string) {
	var aligned strings.Builder
	table := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(table, row) // a Builder does not fail
	}
	_ = table.Flush()
	for line := range strings.Lines(aligned.String()) {
		o.printf("%s\n", strings.TrimRight(line, " \n"))
	}
}

// byteSize formats a size in decimal units, as bandwidth is given.
func byteSize(bytes int64) string {
	switch size := float64(bytes); {
	case size >= 1e9:
		return fmt.Sprintf("%.2fGB", size/1e9)
	case size >= 1e6:
		return fmt.Sprintf("%.1fMB", size/1e6)
	case size >= 1e3:
		return fmt.Sprintf("%.1fkB", size/1e3)
	default:
		return fmt.Sprintf("%dB", bytes)
	}
}
