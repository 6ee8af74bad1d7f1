package jit

import "github.com/safednn/safednn/internal/driver"

// Mark returns a step that stores value at a device address.
func (l *Library) Mark(address uintptr, value uint32) (driver.Step, error) {
	return l.control("safednn_mark", Fields{"address", driver.Arg{Add: uint64(address)}, "value", uint64(value)})
}

// Delay returns a step that keeps the stream busy for a time, or until the uint32 at a device address is not zero.
func (l *Library) Delay(released uintptr, micros int) (driver.Step, error) {
	return l.control("safednn_delay", Fields{"released", driver.Arg{Add: uint64(released)}, "nanos", max(micros, 0) * 1000})
}

func (l *Library) control(name string, params Fields) (driver.Step, error) {
	b := l.NewBuilder(name)
	b.Launch(Launch{Sources: sources, File: "control.cu", Name: name, Grid: Dim{1}, Block: Dim{1}}, params)
	lowered, err := b.Finish()
	if err != nil {
		return driver.Step{}, err
	}
	return lowered.Steps[0], nil
}
