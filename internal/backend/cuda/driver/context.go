package driver

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"
)

// A Device is a GPU that CUDA_VISIBLE_DEVICES leaves visible.
type Device struct {
	Name            string
	MemoryBytes     int
	Multiprocessors int
	Capability      int  // 10*major + minor
	SharedBytes     int  // the most that a block can have
	DriverCUDA      int  // the version that its driver offers, as 1000*major + 10*minor
	MPS             bool // other processes' kernels may run beside this one's

	api *api
	id  int32
}

// Devices starts the driver, and lists the GPUs by ordinal. Its error says why there is none.
func Devices() ([]Device, error) {
	d, err := load()
	if err != nil {
		return nil, err
	}
	var version, count int32
	if err := d.version.call(uintptr(unsafe.Pointer(&version))); err != nil {
		return nil, err
	}
	if version < oldestDriverAPI {
		return nil, fmt.Errorf("the NVIDIA driver offers CUDA %d.%d: install version %d or later", version/1000, version%1000/10, oldestDriver)
	}
	if err = d.init.call(0); err == nil {
		err = d.deviceCount.call(uintptr(unsafe.Pointer(&count)))
	}
	if hasCode(err, codeNoDevice) || err == nil && count == 0 {
		return nil, ErrNoDevice
	}
	if err != nil {
		return nil, fmt.Errorf("the NVIDIA driver did not start (%w): check nvidia-smi", err)
	}
	devices := make([]Device, count)
	for ordinal := range devices {
		if devices[ordinal], err = d.describe(ordinal); err != nil {
			return nil, err
		}
		devices[ordinal].DriverCUDA = int(version)
	}
	return devices, nil
}

func (d *api) describe(ordinal int) (Device, error) {
	const multiprocessorCount, capabilityMajor, capabilityMinor, mostSharedBytes, mpsEnabled = 16, 75, 76, 97, 133
	var name [256]byte
	device := Device{api: d}
	err := errors.Join(
		d.deviceGet.call(uintptr(unsafe.Pointer(&device.id)), uintptr(ordinal)),
		d.deviceName.call(uintptr(unsafe.Pointer(&name[0])), uintptr(len(name)-1), uintptr(device.id)),
		d.deviceMemory.call(uintptr(unsafe.Pointer(&device.MemoryBytes)), uintptr(device.id)),
	)
	attribute := func(which uintptr) int {
		var value int32
		err = errors.Join(err, d.deviceAttribute.call(uintptr(unsafe.Pointer(&value)), which, uintptr(device.id)))
		return int(value)
	}
	device.Name, device.Multiprocessors, device.SharedBytes = goString(&name[0]), attribute(multiprocessorCount), attribute(mostSharedBytes)
	device.Capability = 10*attribute(capabilityMajor) + attribute(capabilityMinor)
	device.MPS = attribute(mpsEnabled) != 0
	return device, err
}

// A Context is a GPU's primary context, which all who open that GPU in one process share. All that uses it must come
// between [Context.Enter] and [Context.Leave].
type Context struct {
	Device
	Handle Handle
	claims int
}

// Open takes a reference to the GPU's context.
func (d Device) Open() (*Context, error) {
	c := &Context{Device: d}
	if err := d.api.retainContext.call(uintptr(unsafe.Pointer(&c.Handle)), uintptr(d.id)); err != nil {
		return nil, fmt.Errorf("%s cannot be used, perhaps because another program holds it: %w", d.Name, err)
	}
	return c, nil
}

// claimants holds a [Context] for each claimed handle. It belongs to the process, as the handles do.
var claimants sync.Map

// Claim says whether this is the one opening of the GPU that holds claims, and if so adds one. Under MPS none is.
func (c *Context) Claim() bool {
	if claimant, _ := claimants.LoadOrStore(c.Handle, c); claimant != c || c.MPS {
		return false
	}
	c.claims++
	return true
}

// Unclaim undoes a successful [Context.Claim].
func (c *Context) Unclaim() {
	if c.claims--; c.claims == 0 {
		claimants.Delete(c.Handle)
	}
}

// Close gives the reference back.
func (c *Context) Close() error { return c.api.releaseContext.call(uintptr(c.id)) }

// Enter binds the goroutine to its thread and the context to that thread, as the driver keeps its current context by
// thread. Leave must follow, even after an error.
func (c *Context) Enter() error {
	runtime.LockOSThread()
	return c.api.setContext.call(c.Handle)
}

// Leave undoes [Context.Enter].
func (c *Context) Leave() { runtime.UnlockOSThread() }

// Memory returns the GPU's free and total bytes.
func (c *Context) Memory() (free, total int, err error) {
	err = c.api.memoryInfo.call(uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free, total, err
}

// EnablePeer lets kernels reach the memory of another context.
func (c *Context) EnablePeer(other Handle) error {
	if err := c.api.enablePeer.call(other, 0); !hasCode(err, codePeerEnabledAlready) {
		return err
	}
	return nil
}

// LoadModule has the driver compile PTX, unless it has that in its cache.
func (c *Context) LoadModule(ptx []byte) (module Handle, err error) {
	err = c.api.loadModule.call(uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(&append(ptx, 0)[0])))
	return module, err
}

// UnloadModule undoes [Context.LoadModule].
func (c *Context) UnloadModule(module Handle) error { return c.api.unloadModule.call(module) }

// Function finds a kernel, and sets its most dynamic shared memory and the carveout that it prefers.
func (c *Context) Function(module Handle, name string, sharedBytes, carveoutPercent int) (function Handle, err error) {
	const maxDynamicShared, preferredCarveout = 8, 9
	if err := c.api.moduleFunction.call(uintptr(unsafe.Pointer(&function)), module, uintptr(unsafe.Pointer(cString(name)))); err != nil {
		return 0, err
	}
	return function, errors.Join(
		c.api.setFunctionAttribute.call(function, maxDynamicShared, uintptr(sharedBytes)),
		c.api.setFunctionAttribute.call(function, preferredCarveout, uintptr(carveoutPercent)),
	)
}
