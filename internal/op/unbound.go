package op

// Unbound is an [Op] without its operands, which are most of its size. A graph has thousands.
type Unbound struct {
	Settings
	Args
	List []Item
}

// Settings are the fields of a [Key] but its operands.
type Settings struct {
	Epilogue Epilogue
	Window
	Groups, Axis, Items int
	Flags               Flag
	Kind                Kind
	Fn                  Fn
	ItemType            DType
}

// Settings returns those of the key.
func (k *Key) Settings() Settings {
	return Settings{k.Epilogue, k.Window, k.Groups, k.Axis, k.Items, k.Flags, k.Kind, k.Fn, k.ItemType}
}

// Key returns the key with these settings and no operands.
func (s *Settings) Key() Key {
	return Key{[Slots]Desc{}, s.Epilogue, s.Window, s.Groups, s.Axis, s.Items, s.Flags, s.Kind, s.Fn, s.ItemType}
}

// Has is [Key.Has].
func (s *Settings) Has(f Flag) bool { return s.Flags&f != 0 }

// Set is [Key.Set].
func (s *Settings) Set(f Flag, on bool) { s.Flags = s.Flags.with(f, on) }

// Access is [Key.Access].
func (s *Settings) Access(slot Slot) Access { return s.Kind.access(s.Flags, slot) }

// TakesEpilogue is [Key.TakesEpilogue].
func (s *Settings) TakesEpilogue() bool { return s.Kind.takesEpilogue(s.Flags) }
