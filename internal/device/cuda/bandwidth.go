package cuda

import "time"

// Bandwidth returns the GB/s, read and written, of a plain copy within the GPU's memory.
func (e *executor) Bandwidth() (float64, error) {
	const size, repeats = 192 << 20, 50 // far more than L2, and two fit in the headroom
	defer e.backend.leave()
	if err := e.backend.enter(); err != nil {
		return 0, err
	}
	s := newStream(e.backend.driver, false)
	memory := arena{stream: s}
	from, to := allocate[byte](&memory, size), allocate[byte](&memory, size)
	s.sync()
	start := time.Now()
	for i := 0; i < repeats && s.err == nil; i++ {
		s.check(s.driver.copyWithin.call(uintptr(to), uintptr(from), size, s.handle))
	}
	s.sync()
	return 2 * size * repeats / float64(time.Since(start).Nanoseconds()), memory.close()
}
