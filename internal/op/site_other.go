//go:build !amd64

package op

import "runtime"

func returnAddresses(pcs *[siteDepth]uintptr) { clear(pcs[runtime.Callers(2, pcs[:]):]) }
