package doctor

import (
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/reference"
)

// The most normalised mean square error (NMSE) that any row may have. One past its limit is excused if the error is
// under innocent times what the rounding of its inputs explains.
const (
	productLimit   = 1e-3
	mlpLimit       = 2e-3
	attentionLimit = 2e-3
	fp8Limit       = 8e-3
	innocent       = 10
	// fewValues is a width below which a row may be small by chance. It is then measured against the typical row.
	fewValues = 64
	// fewRows is too few to average over.
	fewRows = 4
	// columnLimit is for one column over all rows, which finds one wrong row of a matrix among thousands.
	columnLimit = 0.1
	// slopeLimit is for an error in proportion to the result, which rounding never makes.
	slopeLimit = 0.015
)

// A finding is the judgement of one operation.
type finding struct {
	nmse float64 // of the worst row
	// fault is empty if the operation passed. The other fields describe it.
	fault  string
	bad    []*observation
	tensor string
	// result is the index of the wrong result, and column the worst of its columns or -1.
	result, column int
	// inFile says that the reference gives NaN too.
	inFile bool
}

func (f *finding) fail(one *observation, format string, args ...any) {
	if f.bad = append(f.bad, one); f.fault == "" {
		f.fault = fmt.Sprintf("at position %d, ", one.position) + fmt.Sprintf(format, args...)
	}
}

// judge compares the record of an operation with what the reference makes of the same inputs.
func (o oracle) judge(op device.Op, r *record) finding {
	f := finding{column: -1}
	if len(r.rows) == 0 {
		return f
	}
	coarse := o
	coarse.coarse = true
	switch op := op.(type) {
	case *device.Sample:
		for _, one := range r.rows {
			if id := one.choice.ID; id < 0 || int(id) >= len(one.in[0]) {
				f.fail(one, "it chose token %d, which is outside the vocabulary", id)
			} else if problem := reference.CheckChoice(one.in[0], &one.output, &one.choice); problem != "" {
				f.fail(one, "%s", problem)
			}
		}
	case *device.Select:
		rough := sync.OnceValue(func() [][]float64 { return coarse.scores(op, r) })
		for i, scores := range o.scores(op, r) {
			o.judgeChoice(&f, r.rows[i], "position", r.rows[i].selection, scores, deviation(scores), func() []float64 { return rough()[i] })
		}
	case *device.Route:
		o.judgeRoute(&f, op, r.rows)
	default:
		rough := sync.OnceValue(func() []result { return coarse.values(op, r) })
		for i, want := range o.values(op, r) {
			got := make(reference.Rows, len(r.rows))
			for t, one := range r.rows {
				got[t] = one.got[i]
			}
			f.result, f.tensor = i, want.tensor
			if o.compare(&f, r.rows, got, want, o.limitOf(op), func() reference.Rows { return rough()[i].rows }); f.fault != "" {
				break
			}
		}
	}
	return f
}

func (o oracle) limitOf(op device.Op) float64 {
	switch op.(type) {
	case *device.FeedForward, *device.Experts:
		return mlpLimit
	case *device.LatentAttention, *device.GroupedAttention:
		if o.fp8 {
			return fp8Limit
		}
		return attentionLimit
	}
	return productLimit
}

// A gap measures rows against the reference's.
type gap struct {
	rows, columns []float64 // the NMSE of each
	slope         float64   // less 1, averaged over the rows
}

// measure takes rows of the same columns. grains are the residuals that the rows were added to, or nil.
func measure(got, want, grains reference.Rows) gap {
	width := len(want[0])
	g := gap{rows: make([]float64, len(want)), columns: make([]float64, width)}
	energies, typical := make([]float64, len(want)), 0.0
	for t, row := range want {
		for _, x := range row {
			energies[t] += float64(x) * float64(x)
		}
		typical += energies[t] / float64(len(want))
	}
	sizes := make([]float64, width)
	for t, row := range want {
		energy := max(energies[t], math.SmallestNonzeroFloat32)
		if width < fewValues {
			energy = max(energy, typical)
		}
		for i, x := range row {
			d := float64(got[t][i]) - float64(x)
			if grains != nil && grains[t] != nil {
				const float32Steps = 8.0 / (1 << 23)
				d = math.Copysign(max(0, math.Abs(d)-float32Steps*math.Abs(float64(grains[t][i]))), d)
			}
			if math.IsNaN(d) {
				d = math.Inf(1)
			}
			g.rows[t], g.columns[i] = g.rows[t]+d*d/energy, g.columns[i]+d*d/energy
			sizes[i] += float64(x)*float64(x)/energy + 1/float64(width)
			g.slope += d * float64(x) / energy / float64(len(want))
		}
	}
	for i := range g.columns {
		g.columns[i] /= sizes[i]
	}
	return g
}

// compare judges one result. rough returns the coarse oracle's, which is worked out only if the result is in doubt.
func (o oracle) compare(f *finding, rows []*observation, all reference.Rows, want result, limit float64, rough func() reference.Rows) {
	got, grains := make(reference.Rows, len(rows)), make(reference.Rows, len(rows))
	for t, one := range rows {
		if slices.ContainsFunc(want.rows[t], nonFinite) {
			f.inFile = true
			f.fail(one, "the reference too gives a NaN or an infinity")
			return
		}
		if got[t] = pick(all[t], want.columns); one.grain != nil {
			grains[t] = pick(one.grain, want.columns)
		}
	}
	g := measure(got, want.rows, grains)
	floor := sync.OnceValue(func() gap { return measure(rough(), want.rows, nil) })
	f.nmse = max(f.nmse, slices.Max(g.rows))
	limit *= o.slack
	for t, nmse := range g.rows {
		// One rounding of one row may be lucky, so the mean of all counts too.
		if nmse > limit && nmse > limit+innocent*o.slack*max(floor().rows[t], mean(floor().rows)) {
			f.fail(rows[t], "the error is %.1e of the result, and rounding explains %.1e", nmse, floor().rows[t])
		}
	}
	worst := slices.Index(g.columns, slices.Max(g.columns))
	column := worst
	if want.columns != nil {
		column = want.columns[worst]
	}
	switch slope := math.Abs(g.slope); {
	case f.fault != "":
	case len(rows) < fewRows || !o.thorough:
		return
	case g.columns[worst] > columnLimit && g.columns[worst] > columnLimit+innocent*floor().columns[worst]:
		f.fault, f.bad = fmt.Sprintf("value %d of each row has an error of %.1e of its size", column, g.columns[worst]), rows
	case slope > slopeLimit && slope > slopeLimit+math.Sqrt(mean(floor().rows)):
		f.fault, f.bad = fmt.Sprintf("the result is %.3f times the reference's", 1+g.slope), rows
	default:
		return
	}
	f.column = column
}

func mean(values []float64) float64 {
	sum := 0.0
	for _, x := range values {
		sum += x
	}
	return sum / float64(len(values))
}

func deviation(values []float64) float64 {
	centre, sum := mean(values), 0.0
	for _, x := range values {
		sum += (x - centre) * (x - centre)
	}
	return math.Sqrt(sum / float64(len(values)))
}
