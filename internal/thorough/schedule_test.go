package thorough

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/casefile"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/conv"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/replay"
	"github.com/safednn/safednn/internal/testing/fake"
)

// spy is a back end that shows each eager operation to see, which says whether to run it.
type spy struct {
	backend.Device
	see func(*op.Op) bool
}

type spiedStream struct {
	backend.Stream
	see func(*op.Op) bool
}

func (d spy) NewStream(adopt uintptr) (backend.Stream, error) {
	s, err := d.Device.NewStream(adopt)
	return &spiedStream{s, d.see}, err
}

func (s spiedStream) Run(o *op.Op, w backend.Workspace) error {
	if !s.see(o) {
		return nil
	}
	return s.Stream.Run(o, w)
}

func spiedOn(open replay.Opener, see func(*op.Op) bool) replay.Opener {
	return func(name string, opts ...cudnn.Option) (*cudnn.Device, error) {
		dev, err := open(name, opts...)
		if err != nil {
			return nil, err
		}
		s, err := dev.NewStream()
		if err != nil {
			return nil, err
		}
		scope, err := core.Resolve(s)
		scope.Device().Backend = spy{scope.Device().Backend, see}
		return dev, err
	}
}

func TestTheOpeningReachesItsGoalsAndEveryKindOfOperation(t *testing.T) {
	require.Len(t, newSchedule(1).opening, 51, "as docs/replay.md says")
	var kinds sync.Map
	g := fake.New(t, fake.Engine{Index: 1, Micros: 5})
	r := runnerOf(t, g)
	r.Open = spiedOn(g.OpenPublic, func(o *op.Op) bool { kinds.Store(o.Kind, true); return true })
	for _, work := range newSchedule(1).opening {
		if !strings.HasSuffix(work.name, "eager, tuned") { // the layers take long on a fake
			require.NoError(t, r.try(t.Context(), work), work.name)
		}
	}
	report := r.report(goalsOn("cuda:0"))
	assert.ElementsMatch(t, goalsOn("cuda:0")[kernels][1:], report.Missed[kernels])
	assert.Len(t, report.Missed, 1)
	assert.Empty(t, report.Notes)
	for kind := op.Kind(1); kind < op.External; kind++ {
		_, reached := kinds.Load(kind)
		assert.True(t, reached, kind.String())
	}
}

func TestTheLayersAreOfferedEveryKernelThatNeedsTuning(t *testing.T) {
	_, d := newSchedule(1).dice(0)
	for _, l := range slices.Concat(layers, layers) {
		var keys []op.Key
		open := spiedOn(cudnn.Open, func(o *op.Op) bool {
			if o.Kind.IsConv() {
				keys = append(keys, o.Key)
			}
			return false
		})
		require.NoError(t, replay.WithStream(open, "cpu", nil, func(s *cudnn.Stream) error {
			call, err := replay.New(s, l.draw(d), new(replay.Values))
			require.NoError(t, err)
			return call.Run()
		}))
		for _, info := range []driver.Info{
			{Capability: 87, Multiprocessors: 8, SharedMemory: 163 << 10}, {Capability: 86, Multiprocessors: 72, SharedMemory: 99 << 10},
			{Capability: 90, Multiprocessors: 132, SharedMemory: 227 << 10}, {Capability: 120, Multiprocessors: 196, SharedMemory: 99 << 10},
		} {
			var offered []string
			for _, k := range keys {
				for _, v := range conv.Specialized(&jit.Library{Info: info}, &k) {
					offered = append(offered, family(v.Name))
				}
			}
			wanted := slices.DeleteFunc(append([]string{}, l.kernels...), func(name string) bool { return needsHopper(name) && info.Capability != 90 })
			assert.Subset(t, offered, wanted, "%+v", info)
		}
	}

	files, err := filepath.Glob("../gpu/kernels/conv/conv_*.cu")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	covered := []string{"direct kernel", "image kernel", "channelwise kernel", "check kernel", "slices kernel", "expand kernel", "excite kernel"}
	for _, l := range layers {
		covered = append(covered, l.kernels...)
	}
	for _, file := range files {
		if filepath.Base(file) == "conv_normed.cu" { // no case file can ask for it
			continue
		}
		name := strings.NewReplacer("conv_", "", "_", " ", ".cu", " kernel").Replace(filepath.Base(file))
		assert.Contains(t, covered, name, "it needs a layer")
	}
}

// A finding's case is of use only if the command reads it as it was, from within a shell's quotes.
func TestEveryCaseCanBeReplayed(t *testing.T) {
	_, d := newSchedule(1).dice(0)
	for i := range 500 {
		c := *d.ValidCase()
		if i < 2*len(layers) {
			c = *layers[i/2].draw(d)
		}
		if c.Op != casefile.BatchNorm && i%2 == 0 {
			c = onePass(c, []string{forward, dataGradient, weightGradient}[i%3], fmt.Sprint("engine ", i))
		}
		again, err := replay.Parse(strings.NewReader(c.String()))
		require.NoError(t, err, c.String())
		assert.Equal(t, c.String(), again.String())
		assert.NotContains(t, c.String(), "'")
	}
}
