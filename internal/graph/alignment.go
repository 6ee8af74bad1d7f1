package graph

// limitAlignments leaves no view of an input more aligned than that input's description. The recorder's made-up addresses
// are all aligned, and some joined operations take only such operands.
func limitAlignments(g *Graph, _ Options) {
	for _, v := range g.Inputs {
		for _, n := range v.users {
			for i := range n.Uses {
				if u := &n.Uses[i]; u.Value == v {
					u.Desc.Align = min(u.Desc.Align, v.Desc.Align)
				}
			}
		}
	}
}
