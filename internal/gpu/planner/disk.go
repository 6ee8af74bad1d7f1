package planner

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"

	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// formatVersion is that of a stored plan, of the text of its key, and of what a recipe means.
const formatVersion = 1

// disk is the cache of tuned plans: one file for each, named by the hash of its key.
type disk struct {
	dir         string
	environment string
	logger      *slog.Logger
}

// stored is a file of the cache.
type stored struct {
	Version int             `json:"version"`
	Key     string          `json:"key"`
	Sum     string          `json:"sha256"`  // of Recipes
	Recipes json.RawMessage `json:"recipes"` // for calls, and then, if it differs, for graphs
}

func newDisk(cfg backend.Config, info driver.Info) disk {
	return disk{
		dir: cfg.CacheDir, logger: cfg.Logger,
		environment: fmt.Sprintf("%s sm_%d x%d; cuDNN %s %s; workspace %d",
			info.Name, info.Capability, info.Multiprocessors, info.CuDNN, info.CuDNNPath, cfg.WorkspaceLimit),
	}
}

// key spells out all that a plan depends on. It uses no number that a later release might assign differently.
func (d disk) key(k *op.Key) string {
	var b strings.Builder
	pass := map[op.Kind]string{op.ConvForward: "forward", op.ConvData: "data", op.ConvWeight: "weight"}[k.Kind]
	fmt.Fprintf(&b, "%s; %s %v stride %v pad %v %v dilation %v groups %d relu %t accumulate %t in-place %t tf32 %t", d.environment,
		pass, k.Operands[op.W].DType, k.Stride, k.Pad, k.PadEnd, k.Dilation, k.Groups,
		k.Fn == op.ReLU, k.Has(op.Accumulate), k.Has(op.InPlace), k.Has(op.TF32))
	for _, s := range []op.Slot{op.X, op.W, op.Y, op.Bias, op.Residual} {
		o := &k.Operands[s]
		fmt.Fprintf(&b, "; %v %v @%d", o.Dims(), o.Strides[:o.Rank], o.Align)
	}
	return b.String()
}

func hash(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

func (d disk) path(key string) string {
	return filepath.Join(d.dir, "plans", hash([]byte(key))[:32]+".json")
}

// save stores a tuned entry. The folder may be read-only, so a failure is only logged.
func (d disk) save(k *op.Key, e *entry) {
	if d.dir == "" {
		return
	}
	recipes := []recipe{e.eager.recipe}
	if e.replay != e.eager {
		recipes = append(recipes, e.replay.recipe)
	}
	body, _ := json.Marshal(recipes) //nolint:errchkjson // plain data
	key := d.key(k)
	data, _ := json.Marshal(stored{formatVersion, key, hash(body), body}) //nolint:errchkjson // likewise
	err := os.MkdirAll(filepath.Dir(d.path(key)), 0o755)
	if err == nil {
		err = renameio.WriteFile(d.path(key), data, 0o644)
	}
	if err != nil {
		d.logger.Debug("could not store a plan", "error", err)
	}
}

// read returns the recipes of a key, or none if its file is missing, damaged or foreign.
func (d disk) read(k *op.Key) (recipes []recipe) {
	if d.dir == "" {
		return nil
	}
	key := d.key(k)
	data, err := os.ReadFile(d.path(key))
	if err != nil {
		return nil
	}
	var s stored
	if json.Unmarshal(data, &s) != nil || s.Version != formatVersion || s.Key != key || s.Sum != hash(s.Recipes) ||
		json.Unmarshal(s.Recipes, &recipes) != nil {
		d.logger.Warn("ignored a damaged or foreign plan", "file", d.path(key))
		return nil
	}
	return recipes
}

// load returns the entry that the cache on disk has for the key, after checking it like any other, or nil.
func (s *search) load() *entry {
	defer s.close()
	var entries []*entry
	for _, r := range s.disk.read(&s.call.Key) {
		e := s.first(slices.Values([]candidate{{name: "the stored plan", build: func() (*plan, error) { return s.restore(r) }}}))
		if e == nil {
			s.config.Logger.Warn("ignored a stored plan", "operation", s.call.Summary(), "reason", s.failure())
			for _, e := range entries {
				s.discard(e.eager)
			}
			return nil
		}
		entries = append(entries, e)
	}
	if len(entries) == 0 {
		return nil
	}
	e := entries[0]
	e.replay, e.tuned, e.terms, e.candidates = entries[len(entries)-1].eager, true, terms{limit: s.limit}, s.candidates
	return e
}

var errStale = errs.New(errs.ErrNotSupported, "this release has no such candidate")

// restore builds a recipe, if it is one that a search of this key could have found.
func (s *search) restore(r recipe) (*plan, error) {
	k := &s.call.Key
	switch {
	case r.Engine != nil && slices.Contains(forms(k), r.Form):
		g := s.graph(r.Form)
		if g == nil {
			return nil, errors.Join(s.reasons...)
		}
		e, err := g.Restore(*r.Engine)
		if err != nil {
			return nil, err
		}
		return g.around(k, *r.Engine, e), nil
	case r.Split != nil && r.Split.Size > 0 && r.Split.Axis >= 0 && r.Split.Axis < k.Operands[op.Y].Rank:
		pieces := r.Pieces
		return s.assemble(k, *r.Split, func(piece *op.Key, _ int64) (*plan, error) {
			if len(pieces) == 0 {
				return nil, errStale
			}
			inner, next := s.newSearch(&s.call, piece, s.terms), pieces[0]
			defer inner.close()
			pieces = pieces[1:]
			return inner.restore(next)
		})
	}
	for _, c := range append(s.specialized(), s.general()) {
		if c.name == r.Kernel {
			return c.build()
		}
	}
	return nil, errStale
}
