package queue

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// footprint is the memory that an operation uses.
type footprint []usage

type usage struct {
	desc    op.Desc
	address uintptr
	writes  bool
}

func footprintOf(o *op.Op, p *Program, workspace uintptr) footprint {
	all := footprint{{op.Dense(op.Uint8, op.ChannelsFirst, int(p.Workspace)), workspace, true}}
	for s := range op.Slots {
		if o.Operands[s].Present() {
			all = append(all, usage{o.Operands[s], o.Ptr[s], o.Writes(s)})
		}
	}
	return all
}

// conflicts reports whether the order of two operations matters.
func (f footprint) conflicts(other footprint) bool {
	return slices.ContainsFunc(f, func(u usage) bool {
		return slices.ContainsFunc(other, func(v usage) bool {
			return (u.writes || v.writes) && op.Overlap(&u.desc, u.address, &v.desc, v.address)
		})
	})
}

// maxSideBySide bounds the operations that one is compared with.
const maxSideBySide = 64

// nextStrands splits off the start of a list, as strands that may run at once. Operations only suggest their strand:
// one that shares memory with another strand's starts the rest.
func nextStrands(list []listed) (strands [][]listed, rest []listed) {
	if list[0].strand == 0 {
		end := slices.IndexFunc(list, func(l listed) bool { return l.strand != 0 })
		if end < 0 {
			end = len(list)
		}
		return [][]listed{list[:end]}, list[end:]
	}
	for i, l := range list {
		conflicts := func(earlier listed) bool {
			return earlier.strand != l.strand && earlier.footprint.conflicts(l.footprint)
		}
		if l.strand == 0 || i == maxSideBySide || slices.ContainsFunc(list[:i], conflicts) {
			return strands, list[i:]
		}
		at := slices.IndexFunc(strands, func(strand []listed) bool { return strand[0].strand == l.strand })
		if at < 0 {
			at, strands = len(strands), append(strands, nil)
		}
		strands[at] = append(strands[at], l)
	}
	return strands, nil
}
