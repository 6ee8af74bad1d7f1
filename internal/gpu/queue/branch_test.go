package queue

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/safednn/safednn/internal/op"
)

func TestOnlyAPartThatRejoinsWaitsForThoseBeside(t *testing.T) {
	assert.Equal(t, [][]int{nil, {0}, {1}}, branch{}.dependencies(3))

	b := branch{beside: map[int]bool{1: true, 3: true, 7: true}, rejoins: map[int]bool{5: true, 6: true}}
	assert.Equal(t, [][]int{nil, {0}, {0}, {2, 1}, {2}, {4, 3}, {5}, {6}, {6}}, b.dependencies(9))
}

func TestThePartAfterStrandsWaitsForAll(t *testing.T) {
	assert.Equal(t, [][]int{nil, {0}, {0}, {0}, {1, 2, 3}, {1, 2, 3}, {4, 5}}, branch{alongside: []int{2, 3, 5}}.dependencies(7))
}

func TestOperationsThatShareMemoryNeverRunAtOnce(t *testing.T) {
	bytes := op.Dense(op.Uint8, op.ChannelsFirst, 16)
	on := func(strand uint8, read, written uintptr) listed {
		return listed{strand: strand, footprint: footprint{{bytes, read, false}, {bytes, written, true}}}
	}
	a, b, next := on(1, 0, 100), on(2, 0, 200), on(1, 100, 300)
	for _, late := range []listed{on(2, 315, 400), on(3, 400, 15), on(1, 400, 200), {}} {
		strands, rest := nextStrands([]listed{a, b, next, late})
		assert.Equal(t, [][]listed{{a, next}, {b}}, strands)
		assert.Equal(t, []listed{late}, rest)
	}
}
