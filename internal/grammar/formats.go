package grammar

import (
	"fmt"
	"strings"
)

// formatPattern returns a pattern whose texts are all of a format, though the format may have rarer ones too. It is
// empty for the formats that only describe a value.
func formatPattern(name string) (pattern string, known bool) {
	const (
		leapYear = `\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00`
		year     = `[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]`
		day      = `(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31`
		date     = `(?:(?:` + year + `)-(?:` + day + `)|(?:` + leapYear + `)-02-29)`
		minute   = `(?:[01]\d|2[0-3]):[0-5]\d`
		time     = minute + `:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-]` + minute + `)`
		hours    = `T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)`
		duration = `P(?:(?:\d+D|\d+M(?:\d+D)?|\d+Y(?:\d+M(?:\d+D)?)?)(?:` + hours + `)?|` + hours + `|\d+W)`
		octet    = `(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`
		label    = `[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?` // six of these are within a name's 253 characters
		atom     = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]{1,20}"
		segment  = `(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})`
		path     = `(?:/` + segment + `*)*`
		query    = `(?:\?(?:` + segment + `|[/?])*)?(?:#(?:` + segment + `|[/?])*)?`
		uri      = `[a-zA-Z][a-zA-Z0-9+.-]*:(?://[a-zA-Z0-9._~-]*(?::\d{1,5})?` + path + `|/?` + segment + `+` + path + `)` + query
	)
	switch name {
	case "date":
		return date, true
	case "time":
		return time, true
	case "date-time":
		return date + "T" + time, true
	case "duration":
		return duration, true
	case "uuid":
		return `[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}`, true
	case "ipv4":
		return octet + `(?:\.` + octet + `){3}`, true
	case "ipv6":
		return ipv6Pattern(), true
	case "hostname":
		return label + `(?:\.` + label + `){0,5}`, true
	case "email":
		return atom + `(?:\.` + atom + `){0,2}@` + label + `(?:\.` + label + `){1,3}`, true
	case "uri", "iri", "url":
		return uri, true
	case "uri-reference", "iri-reference":
		return uri + `|(?:/?[a-zA-Z0-9._~-]+` + path + `|/)?` + query, true
	case "json-pointer":
		return `(?:/(?:[^~/]|~[01])*)*`, true
	case "byte":
		return `(?:[a-zA-Z0-9+/]{4})*(?:[a-zA-Z0-9+/]{2}==|[a-zA-Z0-9+/]{3}=)?`, true
	case "int32", "int64", "float", "double", "password", "binary", "path", "file-path", "directory-path":
		return "", true
	}
	return "", false
}

func ipv6Pattern() string {
	const group = `[0-9a-fA-F]{1,4}`
	forms := []string{group + `(?::` + group + `){7}`}
	for before := range 8 {
		form := "::"
		if before > 0 {
			form = fmt.Sprintf("%s(?::%s){%d}::", group, group, before-1)
		}
		if before < 7 {
			form += fmt.Sprintf("(?:%s(?::%s){0,%d})?", group, group, 6-before)
		}
		forms = append(forms, form)
	}
	return strings.Join(forms, "|")
}
