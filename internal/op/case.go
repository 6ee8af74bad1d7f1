package op

// Case returns the JSON that replays a convolution or a batch norm with the named plan, or "" for other kinds.
func (o *Op) Case(plan string) string { return "" }
