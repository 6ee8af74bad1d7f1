package networks

import (
	"cmp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/examples/resnet"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// The results are compared with PyTorch's in internal/conformance.

// explain compiles a model, until the test ends, and says what it became for x.
func explain(t *testing.T, q cudnn.Queue, model nn.Forwarder, x *tensor.Tensor) (*compile.Func, *compile.Report) {
	t.Helper()
	f, err := compile.New(q.Device(), t.Name(), model.Forward)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, f.Close()) })
	report, err := f.Explain(q, x)
	require.NoError(t, err)
	return f, report
}

// fusions counts the nodes by their operators, such as "conv2d+relu".
func fusions(r *compile.Report) map[string]int {
	counts := map[string]int{}
	for _, n := range r.Nodes {
		var titles []string
		for _, call := range n.Calls {
			title, _, _ := strings.Cut(call, " ")
			titles = append(titles, title)
		}
		counts[strings.Join(titles, "+")]++
	}
	return counts
}

func TestPlainResNet50IsFusedLikeTheSequential(t *testing.T) {
	s := testdev.Open(t, testdev.Name())
	plain, err := NewResNet50(s, tensor.Float32)
	require.NoError(t, err)
	x := tensor.Randn(s, tensor.Float32, 1, 1, 3, 32, 32)
	f, report := explain(t, s, plain, x)
	assert.Equal(t, map[string]int{
		"conv2d+batchnorm2d+relu": 33, "conv2d+batchnorm2d+add+relu": 16, "conv2d+batchnorm2d": 4,
		"max_pool": 1, "avg_pool": 1, "linear": 1,
	}, fusions(report), report)

	sequential, err := resnet.New(s, resnet.ResNet50, tensor.Float32)
	require.NoError(t, err)
	ours, err := nn.Parameters(plain)
	require.NoError(t, err)
	theirs, err := nn.Parameters(sequential)
	require.NoError(t, err)
	require.Len(t, ours, len(theirs))
	for i, p := range ours {
		if p.Value().Rank() == 1 {
			require.NoError(t, tensor.FillUniform(s, p.Value(), 0.5, 1, uint64(i)))
		}
		twin := slices.IndexFunc(theirs, func(other nn.NamedParameter) bool { return other.Name == p.Name })
		require.NotEqual(t, -1, twin, p.Name)
		require.NoError(t, tensor.Copy(s, theirs[twin].Value(), p.Value()))
	}
	want, err := tensor.ToSlice[float64](t.Context(), s, sequential.Forward(s, x))
	require.NoError(t, err)
	got, err := tensor.ToSlice[float64](t.Context(), s, f.Call(s, x))
	require.NoError(t, err)
	assert.InDeltaSlice(t, want, got, 1e-5*slices.Max(want))
}

// These widths are no multiples of 32, which on some devices would make two of the four.
func TestAConvNeXtBlockIsFourOperations(t *testing.T) {
	s := testdev.Open(t, testdev.Name())
	model, err := NewConvNeXt(s, ConvNeXtConfig{Stages: []ConvNeXtStage{{16, 2}, {24, 3}}, Classes: 8}, tensor.Float16)
	require.NoError(t, err)
	for _, layout := range []tensor.Layout{tensor.ChannelsFirst, tensor.ChannelsLast} {
		_, report := explain(t, s, model, tensor.Empty(s, tensor.Float16, layout, 2, 3, 32, 32))
		assert.Equal(t, map[string]int{
			"conv2d": 5 + 2, "layer_norm": 5 + 3, "linear+gelu": 5, "linear+mul+add": 5, "avg_pool": 1, "linear": 1,
		}, fusions(report), report)
	}
}

// activations returns the most memory that a call adds to the device's, less its result and its convolutions' workspace.
func activations(dev *cudnn.Device, call func() *tensor.Tensor) int64 {
	dev.ResetPeaks()
	before := dev.Stats().InUse
	y := call()
	var workspace int64
	for _, plan := range dev.Plans() {
		workspace = max(workspace, plan.Workspace)
	}
	return dev.Stats().Peak - before - int64(y.Len()*y.DType().Size()) - workspace
}

func TestHiFiGANPeaksWithinFiveOfItsLargestTensor(t *testing.T) {
	for name, cfg := range map[string]HiFiGANConfig{"Piper": HiFiGANPiper, "V1": HiFiGANV1} {
		// The largest tensors are the last stage's, with 256 samples for each frame.
		limit := func(cfg HiFiGANConfig, x *tensor.Tensor) int64 {
			return int64(5 * (cfg.Channels >> len(cfg.Rates)) * 256 * x.Dim(2) * x.DType().Size())
		}
		t.Run(name+" as planned", func(t *testing.T) {
			s := testdev.Open(t, testdev.Name())
			for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float16} {
				model, err := NewHiFiGAN(s, cfg, dtype)
				require.NoError(t, err)
				x := tensor.New(s, dtype, 1, cfg.Features, 400)
				_, report := explain(t, s, model, x)
				assert.LessOrEqual(t, report.ActivationBytes, limit(cfg, x), report)
			}
		})
		t.Run(name+" as measured", func(t *testing.T) {
			s, thin := testdev.Open(t, testdev.Name()), cfg // little work for a CPU
			thin.Features, thin.Channels = cfg.Features/8, cfg.Channels/8
			model, err := NewHiFiGAN(s, thin, tensor.Float32)
			require.NoError(t, err)
			x := tensor.Randn(s, tensor.Float32, 1, 1, thin.Features, 40)
			f, _ := explain(t, s, model, x)
			peak := activations(s.Device(), func() *tensor.Tensor {
				y := f.Call(s, x)
				require.NoError(t, cmp.Or(y.Err(), s.Wait(t.Context())))
				return y
			})
			t.Logf("%.3f times the largest tensor", 5*float64(peak)/float64(limit(thin, x)))
			assert.LessOrEqual(t, peak, limit(thin, x))
		})
	}
}
