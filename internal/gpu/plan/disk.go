package plan

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/safednn/safednn/internal/atomicfile"
	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/op"
)

// formatVersion is that of a stored plan, of the text of its key, and of what a recipe means.
const formatVersion = 1

// Disk is the cache of tuned plans: one file for each, named by the hash of its key.
type Disk struct {
	dir         string
	limit       int64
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

// NewDisk returns the cache in cfg.CacheDir, which stores nothing if that is "".
func NewDisk(cfg backend.Config, info driver.Info) Disk {
	return Disk{
		dir: cfg.CacheDir, limit: cfg.CacheLimit, logger: cfg.Logger,
		environment: fmt.Sprintf("%s sm_%d x%d; cuDNN %s %s; workspace %d",
			info.Name, info.Capability, info.Multiprocessors, info.CuDNN, info.CuDNNPath, cfg.WorkspaceLimit),
	}
}

// key spells out all that a plan depends on. It uses no number that a later release might assign differently.
func (d Disk) key(k *op.Key) string {
	var b strings.Builder
	pass := map[op.Kind]string{op.ConvForward: "forward", op.ConvData: "data", op.ConvWeight: "weight"}[k.Kind]
	fmt.Fprintf(&b, "%s; %s %v stride %v pad %v %v dilation %v groups %d relu %t accumulate %t in-place %t tf32 %t", d.environment,
		pass, k.Operands[op.W].DType, k.Stride, k.Pad, k.PadEnd, k.Dilation, k.Groups,
		k.Fn == op.ReLU, k.Has(op.Accumulate), k.Has(op.InPlace), k.Has(op.TF32))
	for _, s := range []op.Slot{op.X, op.W, op.Y, op.Bias, op.Residual} {
		o := &k.Operands[s]
		fmt.Fprintf(&b, "; %v %v @%d", o.Dims(), o.Strides[:o.Rank], o.Align)
	}
	if scale, shift := &k.Operands[op.Scale], &k.Operands[op.Shift]; k.HasPrologue() {
		fmt.Fprintf(&b, "; scale %v %d @%d shift %v %d @%d rectified %t",
			scale.DType, scale.Strides[0], scale.Align, shift.DType, shift.Strides[0], shift.Align, k.Has(op.Rectified))
	}
	if k.FinishesNorm() {
		fmt.Fprintf(&b, "; norm of %d rows rectified %t signs %t", k.Operands[op.Scale].Shape[0], k.Has(op.Rectified), k.Operands[op.FinishedSigns].Present())
	}
	if k.HasSums() {
		fmt.Fprintf(&b, "; sums gated %t", k.Operands[op.Signs].Present())
	}
	if k.Operands[op.Own].Present() {
		b.WriteString("; own result kept")
	}
	for s := op.Extra; s < op.Slots; s++ {
		if o := &k.Operands[s]; o.Present() {
			fmt.Fprintf(&b, "; %v %v %v @%d", op.FromSlot(s), o.DType, o.Strides[:o.Rank], o.Align)
		}
	}
	for _, step := range k.Epilogue.Steps() {
		fmt.Fprintf(&b, "; %s gradient %t of %v with %v %v gives %v", step.Fn.Function().Name, step.Gradient, step.In, step.S1, step.S2, step.DType)
	}
	return b.String()
}

func hash(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

func (d Disk) path(key string) string {
	return filepath.Join(d.dir, "plans", hash([]byte(key))[:32]+".json")
}

// Save stores the tuned plans for calls and for graphs. The folder may be read-only, so a failure is only logged.
func (d Disk) Save(k *op.Key, eager, replay *Plan) {
	if d.dir == "" {
		return
	}
	recipes := []Recipe{eager.Recipe}
	if replay != eager {
		recipes = append(recipes, replay.Recipe)
	}
	body, _ := json.Marshal(recipes) //nolint:errchkjson // plain data
	key := d.key(k)
	data, _ := json.Marshal(stored{formatVersion, key, hash(body), body}) //nolint:errchkjson // likewise
	err := os.MkdirAll(filepath.Dir(d.path(key)), 0o755)
	if err == nil {
		err = atomicfile.WriteFile(d.path(key), data)
	}
	if err != nil {
		d.logger.Debug("could not store a plan", "error", err)
	}
}

// Read returns the recipes of a key, or none if its file is missing, damaged or foreign.
func (d Disk) Read(k *op.Key) (recipes []Recipe) {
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
	_ = os.Chtimes(d.path(key), time.Time{}, time.Now()) // for Prune; the folder may be read-only
	return recipes
}
