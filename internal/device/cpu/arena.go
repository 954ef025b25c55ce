package cpu

import "unsafe"

// An arena lays out slices in one block of memory. While a program is compiled each operation says how much of
// each slice it needs, and the slice gets the most that any asked for.
type arena struct {
	claims []claim
	index  map[any]int // of the claim, by the slice's address
}

type claim struct {
	bytes int
	bind  func(memory []byte)
}

// claimAlignment is a cache line, and the widest vector.
const claimAlignment = 64

// need makes sure that the slice, whose elements hold no pointers, will have at least count of them.
func need[T any](a *arena, slice *[]T, count int) {
	if count == 0 {
		return
	}
	size := int(unsafe.Sizeof(*new(T)))
	i, ok := a.index[slice]
	if !ok {
		i = len(a.claims)
		a.index[slice] = i
		a.claims = append(a.claims, claim{bind: func(memory []byte) {
			*slice = unsafe.Slice((*T)(unsafe.Pointer(&memory[0])), len(memory)/size)
		}})
	}
	a.claims[i].bytes = max(a.claims[i].bytes, count*size)
}

func (a *arena) size() int {
	total := 0
	for _, c := range a.claims {
		total += roundUp(c.bytes, claimAlignment)
	}
	return total
}

// bind points every slice at its part of memory.
func (a *arena) bind(memory []byte) {
	for _, c := range a.claims {
		c.bind(memory[:c.bytes])
		memory = memory[roundUp(c.bytes, claimAlignment):]
	}
}
