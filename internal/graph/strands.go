package graph

import (
	"iter"
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// A rough model of a large GPU, in microseconds. It only has to tell where running side by side can pay.
const (
	bytesPerMicro    = 3e6
	productsPerMicro = 3.5e8
	launchMicros     = 2
	slowness         = 2  // of a node alone, against its floor
	forkMicros       = 2  // for each strand
	longestStretch   = 32 // in nodes
)

// assignStrands finds stretches of nodes that fall into independent strands, which a captured graph then runs side by
// side. All that a stretch uses lives to its end, so it takes none that would raise the peak of memory.
func assignStrands(g *Graph, o Options) {
	for _, n := range g.Nodes {
		n.Op.Strand = 0
	}
	if !o.SideBySide {
		return
	}
	s := newScheduler(g)
	// best[i] is the stretch, perhaps of one node, that starts the best division of the nodes from i on.
	best := make([]stretch, len(g.Nodes)+1)
	for first := len(g.Nodes) - 1; first >= 0; first-- {
		best[first] = stretch{end: first + 1, gain: best[first+1].gain}
		for candidate := range s.stretchesFrom(first) {
			candidate.gain += best[candidate.end].gain
			if candidate.gain > best[first].gain {
				candidate.strands = slices.Clone(candidate.strands)
				best[first] = candidate
			}
		}
	}
	for first := 0; first < len(g.Nodes); first = best[first].end {
		var numbered []int
		for i, strand := range best[first].strands {
			if !slices.Contains(numbered, strand) {
				numbered = append(numbered, strand)
			}
			n := g.Nodes[first+i]
			n.Op.Strand = uint8(slices.Index(numbered, strand) + 1)
			for _, u := range n.Uses {
				u.Value.Last = max(u.Value.Last, best[first].end-1)
			}
		}
	}
}

// stretch is some nodes in a row.
type stretch struct {
	end     int
	strands []int // for each node, a number that it shares with the others of its strand
	gain    float64
}

type scheduler struct {
	nodes        []*Node
	needs        [][]int   // of each node, the positions of those shortly before that it must follow
	floors       []float64 // of each node
	alive, fresh []int     // at each node, the bytes of all temporaries, and of those that start there
	peak         int
}

func newScheduler(g *Graph) *scheduler {
	count := len(g.Nodes)
	s := &scheduler{nodes: g.Nodes, needs: make([][]int, count), floors: make([]float64, count), alive: make([]int, count+2), fresh: make([]int, count+1)}
	for _, v := range g.Values {
		if v.Role == Temporary || v.Role == Input {
			s.fresh[max(v.First, 0)] += v.Bytes
			s.alive[max(v.Last, 0)+1] -= v.Bytes
		}
	}
	alive := 0
	for i, n := range g.Nodes {
		alive += s.alive[i] + s.fresh[i]
		s.alive[i], s.peak = alive, max(s.peak, alive)
		s.needs[i], s.floors[i] = n.needs(), float64(n.Traffic())/bytesPerMicro
		if n.Op.Kind.IsConv() {
			s.floors[i] = max(s.floors[i], new(n.Key()).Products()/productsPerMicro)
		}
	}
	return s
}

// needs returns the positions of the nodes, within a stretch before n, that write what it uses or use what it writes.
func (n *Node) needs() (positions []int) {
	for i := range n.Uses {
		u, access := &n.Uses[i], op.Write
		if u.Access.Writes() {
			access = op.Update
		}
		first, _ := findPosition(u.Value.users, n.position-longestStretch)
		end, _ := findPosition(u.Value.users, n.position)
		for _, earlier := range u.Value.users[first:end] {
			if earlier.touches(&u.View, access) {
				positions = append(positions, earlier.position)
			}
		}
	}
	return positions
}

// stretchesFrom yields those that start at a position and have several strands. Each is valid until the next.
func (s *scheduler) stretchesFrom(first int) iter.Seq[stretch] {
	return func(yield func(stretch) bool) {
		var strands []int
		var micros [longestStretch]float64 // of each strand
		count, floor, total, bytes := 0, 0.0, 0.0, s.alive[first]-s.fresh[first]
		for i := first; i < min(first+longestStretch, len(s.nodes)); i++ {
			bytes += s.fresh[i]
			if bytes > s.peak || s.nodes[i].opaque() {
				return
			}
			own := len(strands)
			micros[own] = launchMicros + slowness*s.floors[i]
			strands, count, floor, total = append(strands, own), count+1, floor+s.floors[i], total+micros[own]
			for _, earlier := range s.needs[i] {
				if earlier >= first && strands[earlier-first] != own {
					joined := strands[earlier-first]
					for j := range strands {
						if strands[j] == joined {
							strands[j] = own
						}
					}
					micros[own], micros[joined], count = micros[own]+micros[joined], 0, count-1
				}
			}
			gain := total - max(floor, slices.Max(micros[:])) - forkMicros*float64(count)
			if count > 1 && count <= op.MaxStrands && !yield(stretch{i + 1, strands, gain}) {
				return
			}
		}
	}
}
