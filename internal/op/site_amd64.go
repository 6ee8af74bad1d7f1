package op

// returnAddresses follows frame pointers, which takes a fiftieth of the time of runtime.Callers.
//
//go:noescape
func returnAddresses(pcs *[siteDepth]uintptr)
