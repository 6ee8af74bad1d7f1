package conv

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/gpu/kernels/norm"
)

// crew is how a block of conv_hopper.cu employs its warpgroups.
type crew struct{ teams, team, strips int }

var crews = []crew{{1, 1, 1}, {1, 2, 1}, {1, 3, 1}, {1, 2, 2}, {2, 1, 1}, {2, 2, 1}, {2, 1, 2}, {4, 1, 1}, {4, 1, 2}}

// By the warpgroups that multiply: the registers that each of their threads claims, and how many may hold sums.
var (
	claimedRegisters = [...]int{2: 232, 3: 160, 4: 112}
	sumRegisters     = [...]int{1: 128, 2: 128, 3: 96, 4: 64}
)

// hopperTile is a division of a convolution's work: see conv_hopper.cuh.
type hopperTile struct {
	crew
	feed                      feed
	columns, depth, walkers   int
	inputStages, filterStages int
	shared                    int
	cycles                    float64 // an estimate of the whole kernel's
}

func (t *hopperTile) rows() int { return 64 * t.team * t.strips }

func (t *hopperTile) String() string {
	return fmt.Sprintf("%dx%dx%d, %s, %d by %d warps", t.rows(), t.columns, t.depth, strings.ToLower(string(t.feed)), t.teams, 4*t.team)
}

// bestTiles returns the best tile of the most promising crews.
func (h *hopperConv) bestTiles() []hopperTile {
	const cyclesForEach = 3000 // a longer kernel repays more compilations
	var best []hopperTile
	for _, t := range h.tiles() {
		wanted := len(best) == 0 || len(best) < min(1+int(best[0].cycles/cyclesForEach), maxConvVariants)
		if wanted && !slices.ContainsFunc(best, func(b hopperTile) bool { return b.crew == t.crew && b.feed == t.feed }) {
			best = append(best, t)
		}
	}
	return best
}

// tiles lists those that fit, the most promising first.
func (h *hopperConv) tiles() (tiles []hopperTile) {
	depth := min(max(jit.PowerOfTwo(h.filter.Shape[1]), 16), 64)
	for _, f := range h.feeds() {
		for _, c := range crews {
			widest := 2 * sumRegisters[c.teams*c.team] / c.strips
			if h.key.HasPrologue() {
				widest = 128 * jit.Bit(c.teams*c.team <= 2 && c.strips == 1)
			}
			for columns := 16; columns <= widest; columns += 16 {
				// A narrower tile with as many blocks across does the same work.
				across := jit.CeilDiv(h.out.Shape[1], columns)
				narrowest, narrower := 16<<jit.Bit(h.gated()), columns-16
				if h.sums() { // a lane must stay in the same channels
					narrower = columns / 2
				}
				if columns > narrowest && across == jit.CeilDiv(h.out.Shape[1], narrower) || h.sums() && columns != max(jit.PowerOfTwo(columns), narrowest) {
					continue
				}
				if t := (hopperTile{crew: c, feed: f, columns: columns, depth: depth}); h.complete(&t) {
					tiles = append(tiles, t)
				}
			}
		}
	}
	slices.SortStableFunc(tiles, func(a, b hopperTile) int { return cmp.Compare(a.cycles, b.cycles) })
	return tiles
}

// complete sizes the grid and the rings, and estimates the time. It reports whether the tile fits.
func (h *hopperConv) complete(t *hopperTile) bool {
	const mostStages, mostKept, mostAcross = 12, 96, 1 << 16
	strips, stripRows, stageTaps := jit.CeilDiv(h.positions(), 64), 64, 1
	if t.feed == feedPatches {
		out, patch, width := h.out.Shape, h.patch(), h.stripWidth()
		strips = out[0] * out[2] * jit.CeilDiv(out[3], 64/width) * jit.CeilDiv(out[4], width)
		stripRows, stageTaps = jit.CeilDiv(patch[0]*patch[1]*patch[2], 8)*8, h.taps()
	}
	tiles, across := jit.CeilDiv(strips, t.team*t.strips), jit.CeilDiv(h.out.Shape[1], t.columns)
	t.walkers = min(max(h.Info.Multiprocessors/across, 1), tiles)
	turns, steps := jit.CeilDiv(tiles, t.walkers), h.taps()*jit.CeilDiv(h.filter.Shape[1], t.depth)
	tileStages := steps / stageTaps

	inputBytes, filterBytes := t.team*t.strips*stripRows*2*t.depth, t.columns*2*t.depth
	if h.transposed {
		filterBytes = jit.CeilDiv(t.columns, 64) * 128 * t.depth
	}
	added := h.key.Operands[convAddend(&h.key)].Present()
	trays := 4 * t.teams * t.team
	if added {
		trays *= t.strips
	}
	const padding, barriers = 1024, 24*mostStages + 16*mostKept + 64
	fixed := trays*16*(2*t.columns+16) + 4*t.columns + padding + barriers
	if h.gated() {
		fixed += 4 * t.teams * t.team * t.strips * 16 * (2*t.columns + 16 + t.columns/8)
	}
	if h.sums() && jit.CeilDiv(turns, t.teams)*t.strips*t.columns/16 > norm.LongestSum {
		return false
	}
	room := h.Info.SharedMemory - reservedShared - fixed
	keeps := steps <= mostKept && room-steps*filterBytes >= min(turns*tileStages, 3+jit.Bit(stageTaps == 1))*inputBytes
	switch {
	case keeps:
		t.filterStages = steps
	case stageTaps > 1:
		t.filterStages = min((room-2*inputBytes)/filterBytes, mostStages, steps)
	default:
		t.filterStages = min(room/(inputBytes+filterBytes), mostStages, steps)
	}
	t.inputStages = min((room-t.filterStages*filterBytes)/inputBytes, mostStages, turns*tileStages)
	t.shared = fixed + t.inputStages*inputBytes + t.filterStages*filterBytes
	if t.filterStages < min(3, steps) || t.inputStages < min(2, turns*tileStages) || t.teams > turns || across > mostAcross {
		return false
	}

	t.cycles = h.estimate(t, turns, steps, tileStages, inputBytes, filterBytes) * float64(jit.CeilDiv(across, h.Info.Multiprocessors))
	return true
}

// estimate returns the cycles of a block that takes some tiles. Its constants were fitted to 500 timings on an H100, where
// the best of its first three tiles was on average 1% slower than the best that was timed.
func (h *hopperConv) estimate(t *hopperTile, turns, steps, tileStages, inputBytes, filterBytes int) float64 {
	const stepCycles, bytesPerCycle, latency = 200, 66, 1150
	added := jit.Bit(h.key.Operands[convAddend(&h.key)].Present())
	n, elements := float64(turns), float64(t.rows()*t.columns)

	// A tile's products wait for the tensor cores or for shared memory, for L2, for their own loop, or for room in a ring.
	products := float64(t.team*t.strips*steps*t.depth/16) * max(float64(t.columns)/2, float64(64+t.columns)/3.6)
	waits, ring, filters := steps, t.filterStages, float64(steps*filterBytes)
	if t.filterStages == steps {
		waits, ring, filters = tileStages, t.inputStages, filters/n
	}
	copies := (float64(tileStages*inputBytes) + filters + elements*float64(2+2*added+2*jit.Bit(h.gated()))) / bytesPerCycle
	loop := float64(waits * stepCycles * (1 + t.team*jit.Bit(h.key.HasPrologue())))
	refills := float64(waits * latency * jit.Bit(turns*waits > ring) / max(ring-1, 1))
	main := math.Pow(math.Pow(products, 4)+math.Pow(copies, 4)+math.Pow(loop, 4)+math.Pow(refills, 4), 0.25)

	// Teams hide each other's waits, but an epilogue's work adds to that of the products.
	epilogue := elements / 128 * float64(10+10*jit.Bit(h.key.Epilogue.Present())+6*jit.Bit(h.sums())+3*jit.Bit(h.gated()))
	alone := epilogue*(1+0.8/float64(t.team)) + float64(300*added)
	return max(n*(max(main, epilogue)+min(products, epilogue))+alone, float64(jit.CeilDiv(turns, t.teams))*(main+alone))
}
