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
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"
	"unsafe"
)

const (
	oldestDriver     = 550   // the first that accepts the PTX of nvcc 12.4
	oldestDriverAPI  = 12040 // as cuDriverGetVersion reports it
	oldestCapability = 80
)

// baselineVariable names the environment variable that, set to 1, keeps a newer GPU to the kernels for sm_80.
const baselineVariable = "LUCID_CUDA_BASELINE"

// ShareVariable names the environment variable that, set to 1, says that several ranks may run on one GPU.
const ShareVariable = "LUCID_CUDA_SHARE"

// A Backend is one GPU.
type Backend struct {
	driver  *driver
	device  int32
	context handle
	name    string
	log     *slog.Logger
	// capability is the compute capability whose kernels run, as 10*major + minor.
	capability      int
	multiprocessors int
	// stashBytes is that constant if the GPU has so much shared memory, and otherwise 0.
	stashBytes int
	modules    []handle
	kernels    kernels

	// patience bounds a wait for another rank. It is below that of package parallel, which cannot tell who is to blame.
	patience time.Duration
	// tamper lets a test break the direct way to other ranks.
	tamper func(*exchangeArgs)
	// mostGraphs lets a test replace usualGraphs.
	mostGraphs int
	// These let a test make small experts visit in batches, keep a given share of them on the GPU, and leave them unpinned.
	visitBytes    int
	residentShare float64
	pinRefusal    error
}

// A Device is a GPU that CUDA_VISIBLE_DEVICES leaves visible.
type Device struct {
	Name        string
	MemoryBytes int
}

// Devices lists the GPUs by ordinal. Its error says why there is none.
func Devices() ([]Device, error) {
	d, count, err := startDriver()
	if err != nil {
		return nil, err
	}
	devices := make([]Device, count)
	for ordinal := range devices {
		if _, devices[ordinal], err = describeDevice(d, ordinal); err != nil {
			return nil, err
		}
	}
	return devices, nil
}

// Open is [OpenDevice] for the first GPU, with no log.
func Open() (*Backend, error) { return OpenDevice(0, slog.New(slog.DiscardHandler)) }

// OpenDevice loads the kernels on a GPU. Its error says why that cannot be used. The log is told how ranks reach each
// other. Several ranks may each open the same GPU.
func OpenDevice(ordinal int, log *slog.Logger) (*Backend, error) {
	d, count, err := startDriver()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("there is no GPU %d, as the driver sees %d: check CUDA_VISIBLE_DEVICES", ordinal, count)
	}
	b := &Backend{driver: d, log: log, patience: 15 * time.Second}
	if err := b.examine(ordinal); err != nil {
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

// startDriver also returns the number of GPUs, which is not zero.
func startDriver() (*driver, int, error) {
	d, err := loadDriver()
	if err != nil {
		return nil, 0, err
	}
	var version, count int32
	if err := d.version.call(uintptr(unsafe.Pointer(&version))); err != nil {
		return nil, 0, err
	}
	if version < oldestDriverAPI {
		return nil, 0, fmt.Errorf("the NVIDIA driver offers CUDA %d.%d: install version %d or later", version/1000, version%1000/10, oldestDriver)
	}
	// Ranks that share a GPU wait for each other, so each needs a hardware queue of its own. The default is 8 in all.
	const queues = "CUDA_DEVICE_MAX_CONNECTIONS"
	if os.Getenv(ShareVariable) == "1" && os.Getenv(queues) == "" {
		err = os.Setenv(queues, "32")
	}
	if err = cmp.Or(err, d.init.call(0)); err == nil {
		err = d.deviceCount.call(uintptr(unsafe.Pointer(&count)))
	}
	if hasCode(err, codeNoDevice) || err == nil && count == 0 {
		return nil, 0, errors.New("the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES")
	}
	if err != nil {
		return nil, 0, fmt.Errorf("the NVIDIA driver did not start (%w): check nvidia-smi", err)
	}
	return d, int(count), nil
}

func describeDevice(d *driver, ordinal int) (id int32, described Device, err error) {
	var name [256]byte
	err = errors.Join(
		d.deviceGet.call(uintptr(unsafe.Pointer(&id)), uintptr(ordinal)),
		d.deviceName.call(uintptr(unsafe.Pointer(&name[0])), uintptr(len(name)-1), uintptr(id)),
		d.deviceMemory.call(uintptr(unsafe.Pointer(&described.MemoryBytes)), uintptr(id)),
	)
	described.Name = goString(&name[0])
	return id, described, err
}

func (b *Backend) examine(ordinal int) error {
	const multiprocessorCount, capabilityMajor, capabilityMinor, mostSharedBytes = 16, 75, 76, 97
	var multiprocessors, major, minor, sharedBytes int32
	d := b.driver
	id, described, err := describeDevice(d, ordinal)
	if err := errors.Join(err,
		d.deviceAttribute.call(uintptr(unsafe.Pointer(&multiprocessors)), multiprocessorCount, uintptr(id)),
		d.deviceAttribute.call(uintptr(unsafe.Pointer(&major)), capabilityMajor, uintptr(id)),
		d.deviceAttribute.call(uintptr(unsafe.Pointer(&minor)), capabilityMinor, uintptr(id)),
		d.deviceAttribute.call(uintptr(unsafe.Pointer(&sharedBytes)), mostSharedBytes, uintptr(id)),
	); err != nil {
		return err
	}
	b.device, b.name, b.multiprocessors, b.capability = id, described.Name, int(multiprocessors), int(10*major+minor)
	if b.capability < oldestCapability {
		return fmt.Errorf("%s has compute capability %d.%d, and lucid needs 8.0 (Ampere) or later", b.name, major, minor)
	}
	if os.Getenv(baselineVariable) == "1" {
		b.name, b.capability = b.name+", sm_80 kernels", oldestCapability
	} else if sharedBytes >= maxSharedBytes+stashBytes+2<<10 { // Kernels have some static shared memory too.
		b.stashBytes = stashBytes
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
