// Package cuda runs programs on an NVIDIA GPU, from Ampere (sm_80) on.
//
// It calls the driver through purego, so it needs no cgo and no toolkit. The kernels are CUDA C++ in kernels/,
// compiled to the PTX in ptx/, which the driver compiles for the GPU at hand and caches.
//
// Compiling a program turns each operation into a function that launches its kernels for a step of a given shape.
// What else differs between steps (tokens, page tables, attention's work list, sampling) is read by the kernels
// from one block of memory, so a decode step can be captured as a graph once for each shape and replayed.
package cuda

//go:generate sh kernels/compile.sh

import (
	"errors"
	"fmt"
	"os"
	"unsafe"
)

const (
	oldestDriver     = 550   // the first that accepts the PTX of nvcc 12.4
	oldestDriverAPI  = 12040 // as cuDriverGetVersion reports it
	oldestCapability = 80
)

// baselineVariable names the environment variable that, set to 1, keeps a newer GPU to the kernels for sm_80.
const baselineVariable = "LUCID_CUDA_BASELINE"

// A Backend is one GPU: the first that CUDA_VISIBLE_DEVICES leaves visible.
type Backend struct {
	driver  *driver
	device  int32
	context handle
	name    string
	// capability is the compute capability whose kernels run, as 10*major + minor.
	capability      int
	multiprocessors int
	modules         []handle
	kernels         kernels
}

// Open finds the GPU and loads the kernels. Its error says why there is no usable GPU.
func Open() (*Backend, error) {
	d, err := loadDriver()
	if err != nil {
		return nil, err
	}
	b := &Backend{driver: d}
	if err := b.findDevice(); err != nil {
		return nil, err
	}
	if err := d.retainContext.call(uintptr(unsafe.Pointer(&b.context)), uintptr(b.device)); err != nil {
		return nil, fmt.Errorf("%s cannot be used, perhaps because another program holds it: %w", b.name, err)
	}
	if err := b.loadKernels(); err != nil {
		return nil, errors.Join(fmt.Errorf("loading the kernels on %s: %w", b.name, err), b.Close())
	}
	return b, nil
}

func (b *Backend) findDevice() error {
	d := b.driver
	var version, count int32
	if err := d.version.call(uintptr(unsafe.Pointer(&version))); err != nil {
		return err
	}
	if version < oldestDriverAPI {
		return fmt.Errorf("the NVIDIA driver offers CUDA %d.%d: install version %d or later", version/1000, version%1000/10, oldestDriver)
	}
	err := d.init.call(0)
	if err == nil {
		err = d.deviceCount.call(uintptr(unsafe.Pointer(&count)))
	}
	if failure, ok := errors.AsType[*driverError](err); ok && failure.code == codeNoDevice || err == nil && count == 0 {
		return errors.New("the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES")
	}
	if err != nil {
		return fmt.Errorf("the NVIDIA driver did not start (%w): check nvidia-smi", err)
	}

	const multiprocessorCount, capabilityMajor, capabilityMinor = 16, 75, 76
	var name [256]byte
	var multiprocessors, major, minor int32
	if err := errors.Join(
		d.deviceGet.call(uintptr(unsafe.Pointer(&b.device)), 0),
		d.deviceName.call(uintptr(unsafe.Pointer(&name[0])), uintptr(len(name)-1), uintptr(b.device)),
		d.deviceAttribute.call(uintptr(unsafe.Pointer(&multiprocessors)), multiprocessorCount, uintptr(b.device)),
		d.deviceAttribute.call(uintptr(unsafe.Pointer(&major)), capabilityMajor, uintptr(b.device)),
		d.deviceAttribute.call(uintptr(unsafe.Pointer(&minor)), capabilityMinor, uintptr(b.device)),
	); err != nil {
		return err
	}
	b.name, b.multiprocessors, b.capability = goString(&name[0]), int(multiprocessors), int(10*major+minor)
	if b.capability < oldestCapability {
		return fmt.Errorf("%s has compute capability %d.%d, and lucid needs 8.0 (Ampere) or later", b.name, major, minor)
	}
	if os.Getenv(baselineVariable) == "1" {
		b.name, b.capability = b.name+", sm_80 kernels", oldestCapability
	}
	return nil
}

// Name implements [device.Backend].
func (b *Backend) Name() string { return "cuda: " + b.name }

// Close implements [device.Backend].
func (b *Backend) Close() error {
	if b.context == 0 {
		return nil
	}
	err := b.enter()
	defer b.leave()
	for _, module := range b.modules {
		err = errors.Join(err, b.driver.unloadModule.call(module))
	}
	b.context = 0
	return errors.Join(err, b.driver.releaseContext.call(uintptr(b.device)))
}

// overlaps says whether a kernel may start before its predecessor has ended.
func (b *Backend) overlaps() bool { return b.capability >= 90 }
