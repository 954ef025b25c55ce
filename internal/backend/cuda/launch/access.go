package launch

import (
	"fmt"
	"reflect"
	"unsafe"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
)

// An Access is memory that a record may read or write.
type Access struct {
	Name string // of the argument, such as "Segments[0].Sink.Values"
	At   driver.Address
	// Bytes is 0 for a kernel's pointer, which may reach as far as the buffer, matrix or list that it starts.
	Bytes int
	// Writes says that the pointer is not const. What is written may be read too.
	Writes bool
}

// Accesses returns the record's reads and writes. A kernel's are the pointers in its arguments that are not null, and not
// those that it finds in memory. It allocates, so it is for passes over a list that is kept.
func (r *Record) Accesses() []Access {
	switch r.Kind {
	case Kernel:
		return pointers(nil, "", reflect.NewAt(r.Kernel.Args(), unsafe.Pointer(&r.Args[0])).Elem(), false)
	case Copy:
		args := ArgsOf[CopyArgs](r)
		return []Access{{"From", args.From, args.Bytes, false}, {"To", args.To, args.Bytes, true}}
	case SetWord:
		return []Access{{"At", ArgsOf[WordArgs](r).At, 4, true}}
	case Clear:
		args := ArgsOf[ClearArgs](r)
		return []Access{{"At", args.At, args.Bytes, true}}
	case Collective, HostCall, HostJob:
		return r.Callee.Accesses(r)
	}
	return nil
}

func pointers(found []Access, name string, v reflect.Value, writes bool) []Access {
	switch {
	case v.Type() == reflect.TypeFor[driver.Address]() && v.Uint() != 0:
		return append(found, Access{Name: name[1:], At: driver.Address(v.Uint()), Writes: writes})
	case v.Kind() == reflect.Array:
		for i := range v.Len() {
			found = pointers(found, fmt.Sprintf("%s[%d]", name, i), v.Index(i), writes)
		}
	case v.Kind() == reflect.Struct:
		for field, value := range v.Fields() {
			found = pointers(found, name+"."+field.Name, value, field.Tag.Get("access") == "write")
		}
	}
	return found
}
