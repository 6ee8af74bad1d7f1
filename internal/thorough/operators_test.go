package thorough

import (
	"cmp"
	"context"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/catalog"
	"github.com/safednn/safednn/internal/cpu"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/fake"
)

func configOf(g *fake.GPU, seed uint64) Config {
	return Config{Open: g.OpenPublic, Device: "cuda:0", Seed: seed, Time: time.Minute, Grace: time.Minute, Patience: time.Minute}
}

func runnerOf(t *testing.T, g *fake.GPU) *runner {
	return &runner{Config: configOf(g, 0), cacheDir: t.TempDir(), memory: memoryPerTrial}
}

func (r *runner) try(ctx context.Context, work task) error {
	return (&trial{runner: r, task: work}).run(ctx)
}

// eachOutput calls change with the bytes of each float that an operation wrote densely.
func eachOutput(o *op.Op, change func(value []byte)) {
	for s := range op.Slots {
		if d := &o.Operands[s]; d.Present() && o.Writes(s) && d.DType.IsFloat() && d.IsDense() && !o.Has(op.Check) {
			for data := cpu.Bytes(o.Ptr[s], d.Bytes()); len(data) > 0; data = data[d.DType.Size():] {
				change(data[:d.DType.Size()])
			}
		}
	}
}

// roundsOtherwise is a right GPU whose arithmetic is not the CPU's: it turns the last bit of one sum in four.
func roundsOtherwise(t *testing.T) *fake.GPU {
	var mu sync.Mutex
	r := rand.New(rand.NewPCG(1, 2))
	run := func(o *op.Op) {
		fake.Execute(o)
		mu.Lock()
		defer mu.Unlock()
		if (o.Kind.IsConv() || o.Kind == op.MatMul || o.Kind == op.GroupNorm || o.Kind == op.LayerNorm || o.Kind == op.Softmax) && !o.Epilogue.Present() {
			eachOutput(o, func(value []byte) {
				if value[len(value)-1]&0x7f != 0 && r.IntN(4) == 0 { // zero is exact
					value[0] ^= 1
				}
			})
			if o.Kind.IsConv() && o.HasSums() && !o.Has(op.Check|op.OnlyNorm) { // those are of the output as it is stored
				sums := *o
				sums.Set(op.OnlySums, true)
				fake.Execute(&sums)
			}
		}
	}
	g := fake.New(t, fake.Engine{Index: 1, Micros: 5, Run: run})
	g.Kernel = run
	return g
}

// SAFEDNN_TEST_TRIALS sets how many.
func TestOtherRoundingIsNoFinding(t *testing.T) {
	count, err := strconv.Atoi(cmp.Or(os.Getenv("SAFEDNN_TEST_TRIALS"), "40"))
	require.NoError(t, err)
	r, all := runnerOf(t, roundsOtherwise(t)), everyOperator()
	for i := range count {
		o, w := all[i*7%len(all)], []way{eager, captured, compiled}[i/4%3]
		switch i % 4 {
		case 0:
			o, w = catalog.InferenceProgram, compiled
		case 1:
			o = catalog.TrainingProgram
		}
		work := operator(o, uint64(i)*0x9e3779b97f4a7c15>>7, w)
		if err := r.try(t.Context(), work); err != nil {
			t.Errorf("%d, %s: %.300v", i, work.name, err.Error())
		}
	}
}

// The nudges must not explain these away.
func TestAWrongKernelIsAFinding(t *testing.T) {
	for name, spoil := range map[string]func(i int, value []byte){
		"signs":     func(i int, value []byte) { value[len(value)-1] ^= byte(i%4/3) << 7 },
		"a NaN":     func(i int, value []byte) { copy(value, slices.Repeat([]byte{0xff}, len(value)*(1-min(i, 1)))) },
		"all zeros": func(_ int, value []byte) { clear(value) },
	} {
		g := fake.New(t)
		g.Kernel = func(o *op.Op) {
			fake.Execute(o)
			if i := 0; o.Kind == op.GroupNorm {
				eachOutput(o, func(value []byte) { spoil(i, value); i++ })
			}
		}
		all := everyOperator()
		o := all[slices.IndexFunc(all, func(o catalog.Operator) bool { return o.Name == "group_norm.Backward" })]
		for seed := range uint64(4) { // each dtype
			err := runnerOf(t, g).try(t.Context(), operator(o, seed, []way{eager, captured, compiled}[seed%3]))
			require.ErrorContains(t, err, "and on the CPU", "%s, seed %d", name, seed)
		}
	}
}
