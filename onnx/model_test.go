package onnx

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/batch"
	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	f "github.com/safednn/safednn/internal/testing/onnxfile"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

type tensors = map[string]*tensor.Tensor

func openData(ctx context.Context, q cudnn.Queue, data []byte, opts ...Option) (*Model, error) {
	return OpenFS(ctx, q.Device(), fstest.MapFS{"m.onnx": {Data: data}}, "m.onnx", opts...)
}

func mustOpen(t *testing.T, q cudnn.Queue, data []byte, opts ...Option) *Model {
	t.Helper()
	m, err := openData(t.Context(), q, data, opts...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	return m
}

// oneToOne is a model from x, of any shape, to y.
func oneToOne(parts ...f.Part) []byte {
	return f.Model(18, append(parts, f.Input("x", f.Float32), f.Output("y", f.Float32))...)
}

func run(t *testing.T, q cudnn.Queue, m *Model, x *tensor.Tensor) *tensor.Tensor {
	t.Helper()
	outputs, err := m.CallMany(q, x)
	require.NoError(t, err)
	return outputs[0]
}

func scalar(name string, v float32) f.Part { return f.Floats(name, []float32{v}) }

func random(name string, shape ...int) f.Part {
	source, list := rand.New(rand.NewPCG(uint64(name[0]), 1)), make([]float32, elements(shape))
	for i := range list {
		list[i] = source.Float32()/2 + 0.1
	}
	return f.Floats(name, list, shape...)
}

func assertClose(t *testing.T, q cudnn.Queue, want, got *tensor.Tensor, tolerance float64) {
	t.Helper()
	require.NoError(t, got.Err())
	require.Equal(t, want.Shape(), got.Shape())
	e := relativeError(values(t, q, want), values(t, q, got))
	assert.True(t, e <= tolerance, "the error is %g", e)
}

// classifier has weights, statistics, and a shape that is computed.
var classifier = f.Model(18, f.Input("x", f.Float32, -1, 3, -1, -1), f.Output("y", f.Float32, -1, 5),
	random("w", 8, 3, 3, 3), random("scale", 8), random("bias", 8), random("mean", 8), random("var", 8), random("fc", 5, 8), f.Ints("rest", -1),
	f.Node("c = Conv x w"), f.Node("b = BatchNormalization c scale bias mean var"), f.Node("r = Relu b"), f.Node("p = GlobalAveragePool r"),
	f.Node("n = Shape x", f.Attribute("end", 1)), f.Node("s = Concat n rest", f.Attribute("axis", 0)), f.Node("v = Reshape p s"),
	f.Node("y = Gemm v fc", f.Attribute("transB", 1)))

// detector goes on after a node whose size depends on the data.
var detector = f.Model(18, f.Input("boxes", f.Float32, 1, -1, 4), f.Input("logits", f.Float32, 1, 1, -1), f.Output("y", f.Float32), f.Output("count", f.Int64),
	f.Ints("most", 10), scalar("iou", 0.5), scalar("least", 0.5), f.Ints("two", 2), f.Ints("flat", -1),
	f.Node("scores = Sigmoid logits"), f.Node("all = Shape boxes"), f.Node("kept = NonMaxSuppression boxes scores most iou least"),
	f.Node("column = Gather kept two", f.Attribute("axis", 1)), f.Node("index = Reshape column flat"), f.Node("y = Gather boxes index", f.Attribute("axis", 1)),
	f.Node("size = Shape index"), f.Node("count = Concat size all", f.Attribute("axis", 0)))

func TestRunsAtAnySizeFromManyGoroutines(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		m := mustOpen(t, s, classifier)
		assert.Equal(t, `["x" float32 [n0 3 n2 n3]] ["y" float32 [n0 5]]`, fmt.Sprint(m.Inputs(), m.Outputs()))
		weight := func(name string) *tensor.Tensor { return m.Weights[name].Value() }
		channels := func(name string) *tensor.Tensor { return weight(name).Reshape(8, 1, 1) }
		var running sync.WaitGroup
		for n := 1; n <= 4; n++ {
			running.Go(func() {
				q, err := s.Device().NewStream()
				assert.NoError(t, err)
				x, c := tensor.Randn(q, tensor.Float32, 1, n, 3, 4+n%2, 6), tensor.Empty(q, tensor.Float32, tensor.ChannelsFirst, n, 8, 2+n%2, 4)
				assert.NoError(t, conv.Forward(q, c, x, weight("w"), conv.Config{}))
				normal := nn.Div(q, nn.Sub(q, c, channels("mean")), nn.Sqrt(q, nn.AddScalar(q, channels("var"), 1e-5)))
				pooled := nn.Mean(q, nn.ReLU(q, nn.Add(q, nn.Mul(q, normal, channels("scale")), channels("bias"))), 2, 3)
				want := nn.MatMul(q, pooled, weight("fc").Permute(1, 0))
				assertClose(t, q, want, run(t, q, m, x), 1e-5)
				assertClose(t, q, want, m.Forward(q, x), 1e-5)
			})
		}
		running.Wait()
	})
}

func TestWeightsAreParameters(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		m, x := mustOpen(t, s, classifier), tensor.Randn(s, tensor.Float32, 1, 2, 3, 5, 5)
		list, err := nn.Parameters(m)
		require.NoError(t, err)
		trainable := map[string]bool{}
		for _, p := range list {
			trainable[p.Name] = p.Trainable()
		}
		assert.Equal(t, map[string]bool{"w": true, "scale": true, "bias": true, "fc": true, "mean": false, "var": false}, trainable)

		before := run(t, s, m, x)
		require.NoError(t, tensor.Fill(s, m.Weights["w"].Value(), 0.25))
		assert.NotEqual(t, values(t, s, before), values(t, s, run(t, s, m, x)))
		assertClose(t, s, m.Forward(s, x), run(t, s, m, x), 1e-5)
	})
}

func TestIsPartOfCapturesAndCompiledFunctions(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		m, x := mustOpen(t, s, classifier, DType(tensor.Float16)), tensor.Randn(s, tensor.Float32, 1, 2, 3, 5, 5)
		want := run(t, s, mustOpen(t, s, classifier), x)
		called := func(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor { return run(t, q, m, x) }
		for _, forward := range []func(cudnn.Queue, *tensor.Tensor) *tensor.Tensor{m.Forward, called} {
			outer, err := compile.New(s.Device(), "outer", forward)
			require.NoError(t, err)
			assertClose(t, s, want, outer.Call(s, x), 5e-3)
			require.NoError(t, outer.Close())

			var y *tensor.Tensor
			g, err := s.Capture("captured", func(sc *cudnn.Scope) error { y = forward(sc, x); return y.Err() })
			require.NoError(t, err)
			require.NoError(t, g.Launch())
			assertClose(t, s, want, y, 5e-3)
			require.NoError(t, g.Close())
		}
	})
}

func TestSizesThatDependOnTheData(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		m, corners := mustOpen(t, s, detector), []float64{0, 0, 2, 2, 0, 0, 2, 2.5, 5, 5, 6, 6}
		inputs := tensors{"boxes": tensor.Cast(s, tensor.FromSlice(s, corners, 1, 3, 4), tensor.Float32)}
		for _, c := range []struct {
			logits []float32
			want   []float64
		}{{[]float32{1, 2, 3}, slices.Concat(corners[8:], corners[4:8])}, {[]float32{2, 1, -1}, corners[:4]}, {[]float32{-1, -1, -1}, []float64{}}} {
			inputs["logits"] = tensor.FromSlice(s, c.logits, 1, 1, 3)
			outputs, err := m.Run(t.Context(), s, inputs)
			require.NoError(t, err)
			assert.Equal(t, c.want, values(t, s, outputs["y"]))
			assert.Equal(t, []float64{float64(len(c.want) / 4), 1, 3, 4}, values(t, s, outputs["count"]))
		}
		_, err := s.Capture("detector", func(sc *cudnn.Scope) error { _, err := m.Run(t.Context(), sc, inputs); return err })
		assert.ErrorContains(t, err, `NonMaxSuppression "/kept" needs values on the host`)
	})
}

func TestSpelledOutPatternsBecomeOurs(t *testing.T) {
	constants := []f.Part{scalar("one", 1), scalar("two", 2), scalar("half", 0.5), scalar("root", math.Sqrt2), scalar("eps", 1e-3), f.Ints("last", -1), f.Ints("channels", 1)}
	gate := []f.Part{f.Node("d = Div x root"), f.Node("e = Erf d"), f.Node("g = Add e one")}
	normalized := func(axes string, more ...f.Part) []f.Part {
		return append(more, f.Node("m = ReduceMean x "+axes), f.Node("c = Sub x m"), f.Node("p = Pow c two"), f.Node("v = ReduceMean p "+axes),
			f.Node("a = Add v eps"), f.Node("r = Sqrt a"), f.Node("n = Div c r"), f.Node("k = Mul w n"), f.Node("y = Add k b"))
	}
	type function = func(q cudnn.Queue, x, w, b *tensor.Tensor) *tensor.Tensor
	plain := func(g func(cudnn.Queue, *tensor.Tensor) *tensor.Tensor) function {
		return func(q cudnn.Queue, x, _, _ *tensor.Tensor) *tensor.Tensor { return g(q, x) }
	}
	cases := []struct {
		becomes string
		parts   []f.Part
		want    function
	}{
		{"silu", []f.Part{f.Node("s = Sigmoid x"), f.Node("y = Mul s x")}, plain(nn.SiLU)},
		{"gelu", append(gate[:3:3], f.Node("m = Mul x g"), f.Node("y = Mul m half")), plain(nn.GELU)},
		{"gelu", append(gate[:3:3], f.Node("m = Mul half g"), f.Node("y = Mul x m")), plain(nn.GELU)},
		{"gelu", append(gate[:3:3], f.Node("m = Mul x half"), f.Node("y = Mul m g")), plain(nn.GELU)},
		{"layer_norm", normalized("last", random("w", 5), random("b", 5)), func(q cudnn.Queue, x, w, b *tensor.Tensor) *tensor.Tensor {
			return nn.LayerNormalize(q, x, w, b, -1, 1e-3)
		}},
		{"layer_norm", normalized("channels", random("w", 8, 1, 1), random("b", 8, 1, 1)), func(q cudnn.Queue, x, w, b *tensor.Tensor) *tensor.Tensor {
			return nn.ChannelNormalize(q, x, w.Reshape(8), b.Reshape(8), 1e-3)
		}},
		{"copy|contiguous", []f.Part{f.Ints("split", 2, 2, 2, 2, 3, 5), f.Ints("joined", 2, 2, 6, 10), f.Node("s = Reshape x split"),
			f.Node("t = Transpose s", f.Attribute("perm", []int{0, 1, 4, 2, 5, 3})), f.Node("y = Reshape t joined")},
			func(q cudnn.Queue, x, _, _ *tensor.Tensor) *tensor.Tensor { return nn.PixelShuffle(q, x, 2) }},
	}
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		x := tensor.Contiguous(s, tensor.Randn(s, tensor.Float32, 1, 2, 8, 3, 5), tensor.ChannelsLast)
		for _, c := range cases {
			m := mustOpen(t, s, oneToOne(slices.Concat(constants, c.parts)...))
			assertClose(t, s, c.want(s, x, m.Weights["w"].Value(), m.Weights["b"].Value()), run(t, s, m, x), 1e-6)
			report, err := m.Explain(s, tensors{"x": x})
			require.NoError(t, err)
			require.Len(t, report.Nodes, 1, report)
			assert.Regexp(t, `^(`+c.becomes+`) "/y" \([^()]*\)$`, strings.Join(report.Nodes[0].Calls, " + "))
		}
	})
}

func TestAConcatExtendsAnEarlierOne(t *testing.T) {
	s, first := testdev.Open(t, testdev.Name()), f.Attribute("axis", 0)
	m := mustOpen(t, s, oneToOne(f.Node("a = Neg x"), f.Node("b = Concat x a x", first), f.Node("c = ReduceSum b"), f.Node("y = Concat x a x c", first)))
	assert.Equal(t, []float64{3, -3, 3, 3}, values(t, s, run(t, s, m, tensor.FromSlice(s, []float32{3}))))
	assert.Len(t, m.graph.outputs[0].producer.in, 2)
}

func TestHalfTypesStayChannelsLast(t *testing.T) {
	s := testdev.Open(t, testdev.Name())
	data := oneToOne(random("w", 32, 8, 1, 1), random("u", 8, 8, 1, 1), random("scale", 2), random("bias", 2),
		f.Ints("split", 1, 8, 2, 2, 3, 5), f.Ints("joined", 1, 8, 6, 10), f.Ints("groups", 0, 2, -1),
		f.Node("c = Conv x w"), f.Node("s = Reshape c split"), f.Node("t = Transpose s", f.Attribute("perm", []int{0, 1, 4, 2, 5, 3})), f.Node("j = Reshape t joined"),
		f.Node("g = Reshape j groups"), f.Node("i = InstanceNormalization g scale bias"), f.Node("n = Reshape i joined"), f.Node("y = Conv n u"))
	x, layouts := tensor.Randn(s, tensor.Float32, 1, 1, 8, 3, 5), map[string]tensor.Layout{}
	outputs, err := mustOpen(t, s, data, DType(tensor.Float16)).Trace(t.Context(), s, tensors{"x": x}, func(step Step) { layouts[step.Output] = step.Value.Layout() })
	require.NoError(t, err)
	for _, name := range []string{"c", "j", "n", "y"} {
		assert.Equal(t, tensor.ChannelsLast, layouts[name], name)
	}
	assertClose(t, s, run(t, s, mustOpen(t, s, data), x), outputs["y"], 5e-3)
}

// Each model has a value on its way that no half type could hold, or hold well enough.
func TestHalfTypesKeepSensitiveValuesWide(t *testing.T) {
	first := []f.Part{f.Floats("w", []float32{1}, 1, 1, 1), f.Node("c = Conv x w"), scalar("two", 2), scalar("far", 1e6)}
	for name, parts := range map[string][]f.Part{
		"a sum":            {f.Node("s = ReduceSum c"), f.Node("d = Div c s"), f.Node("y = Conv d w")},
		"squares":          {f.Node("p = Pow c two"), f.Node("m = ReduceMean p"), f.Node("r = Sqrt m"), f.Node("d = Div c r"), f.Node("y = Conv d w")},
		"a length":         {f.Node("l = ReduceL2 c"), f.Node("m = Mul l l"), f.Node("d = Div c m"), f.Node("e = Mul d l"), f.Node("y = Conv e w")},
		"a large constant": {f.Node("a = Add c far"), f.Node("d = Sub a far"), f.Node("y = Conv d w")},
		"the last steps":   {f.Node("y = Mul c c")},
		"the first steps":  {random("rate", 300), f.Node("angle = Mul x rate"), f.Node("wave = Sin angle"), f.Node("y = Conv wave w")},
	} {
		t.Run(name, func(t *testing.T) {
			s := testdev.Open(t, testdev.Name())
			data, x := oneToOne(slices.Concat(first, parts)...), nn.AddScalar(s, nn.Scale(s, tensor.Randn(s, tensor.Float32, 1, 1, 1, 300), 50), 400)
			want := run(t, s, mustOpen(t, s, data), x)
			for dtype, tolerance := range map[tensor.DType]float64{tensor.Float16: 1e-2, tensor.BFloat16: 3e-2} {
				if dtype == tensor.BFloat16 && name == "a large constant" { // it fits, and then swamps the rest
					continue
				}
				y := run(t, s, mustOpen(t, s, data, DType(dtype)), x)
				assert.Equal(t, tensor.Float32, y.DType())
				assertClose(t, s, want, y, tolerance)
			}
		})
	}
}

func TestOutputDTypeRoundsOnlyWhatLeavesTheModel(t *testing.T) {
	// Both scores are 1 in float16. The suppression must see that the second is higher, although they are an output.
	data := f.Model(18, f.Input("boxes", f.Float32, 1, 2, 4), f.Input("x", f.Float32, 1, 1, 2),
		f.Output("scores", f.Float32), f.Output("large", f.Float32), f.Output("kept", f.Int64), f.Ints("most", 1), scalar("far", 1e5),
		f.Node("scores = Abs x"), f.Node("large = Mul x far"), f.Node("kept = NonMaxSuppression boxes scores most"))
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		m := mustOpen(t, s, data, OutputDType(tensor.Float16))
		inputs := tensors{"boxes": tensor.FromSlice(s, []float32{0, 0, 1, 1, 2, 2, 3, 3}, 1, 2, 4), "x": tensor.FromSlice(s, []float32{1, 1.0001}, 1, 1, 2)}
		compiled, err := m.Run(t.Context(), s, inputs)
		require.NoError(t, err)
		traced, err := m.Trace(t.Context(), s, inputs, nil)
		require.NoError(t, err)
		for _, outputs := range []tensors{compiled, traced} {
			for i, want := range []tensor.DType{tensor.Float16, tensor.Float16, tensor.Int64} {
				assert.Equal(t, want, m.Outputs()[i].DType)
				assert.Equal(t, want, outputs[m.Outputs()[i].Name].DType())
			}
			assert.Equal(t, []float64{1, 1}, values(t, s, outputs["scores"]))
			assert.Equal(t, []float64{math.Inf(1), math.Inf(1)}, values(t, s, outputs["large"]))
			assert.Equal(t, []float64{0, 0, 1}, values(t, s, outputs["kept"]))
		}
		_, err = openData(t.Context(), s, data, OutputDType(tensor.Int32))
		assert.ErrorIs(t, err, cudnn.ErrDType)
	})
}

func TestAHalfFileCanBeBatched(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		const float16 = 10
		m := mustOpen(t, s, f.Model(18, f.Input("x", float16, -1, 2), f.Output("y", float16), f.Node("y = Neg x")))
		b, err := batch.New(s.Device(), m)
		require.NoError(t, err)
		results, err := b.Do(t.Context(), batch.Array{Data: []float32{1, 2049}, Shape: []int{2}})
		require.NoError(t, err)
		assert.Equal(t, []float32{-1, -2048}, results[0].Data)
		require.NoError(t, b.Close(t.Context()))

		x := tensor.FromSlice(s, []float32{1, 2049}, 1, 2)
		assert.Equal(t, []float64{-1, -2048}, values(t, s, m.Forward(s, x)))
		_, err = m.Explain(s, tensors{"x": x})
		assert.NoError(t, err)
	})
}

func TestPadKeepsAnyInt64(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		const large = 1<<60 + 1
		m := mustOpen(t, s, f.Model(18, f.Input("x", f.Int64, -1), f.Output("y", f.Int64), f.Ints("pads", 1, -1), f.Ints("fill", large), f.Node("y = Pad x pads fill")))
		y, err := tensor.ToSlice[int64](t.Context(), s, run(t, s, m, tensor.FromSlice(s, []int64{-large, 0, 7})))
		require.NoError(t, err)
		assert.Equal(t, []int64{large, -large, 0}, y)
	})
}

func TestWrongInputsGetTheFix(t *testing.T) {
	s := testdev.Open(t, "cpu")
	m := mustOpen(t, s, f.Model(18, f.Input("image", f.Float32, -1, 3, 4, 4), f.Output("y", f.Float32), f.Node("y = Relu image")))
	image := func(shape ...int) tensors { return tensors{"image": tensor.New(s, tensor.Float32, shape...)} }
	for phrase, inputs := range map[string]tensors{
		`input "image" is [3 4 4], but the model takes [n0 3 4 4]: add the batch axis`: image(3, 4, 4),
		"move them to axis 1":                    image(1, 4, 4, 3),
		"axis 1 must have size 3":                image(1, 1, 4, 4),
		"export the model with that size":        image(1, 3, 4, 5),
		"it has the batch axis twice":            image(8, 1, 3, 4, 4),
		"give it 4 axes":                         image(48),
		"is uint8, but the model takes float32":  {"image": tensor.New(s, tensor.Uint8, 1, 3, 4, 4)},
		`[n0 3 4 4]], and was given ["picture"]`: {"picture": tensor.New(s, tensor.Float32)},
		"was given []":                           nil,
	} {
		_, err := m.Run(t.Context(), s, inputs)
		assert.ErrorContains(t, err, phrase)
	}
	_, err := m.Run(t.Context(), testdev.Open(t, "cpu"), image(1, 3, 4, 4))
	assert.ErrorIs(t, err, cudnn.ErrPlacement)
	_, err = m.Run(t.Context(), nil, image(1, 3, 4, 4))
	assert.ErrorIs(t, err, cudnn.ErrArgument)
	for _, none := range []*Model{nil, {}} {
		assert.ErrorIs(t, none.Forward(s, nil).Err(), cudnn.ErrArgument)
		assert.Empty(t, none.Inputs())
		assert.NoError(t, none.Close())
	}
}

func TestErrorsNameTheNodeAndItsModule(t *testing.T) {
	scopes := f.Field(9, append(f.Field(1, "pkg.torch.onnx.name_scopes"), f.Field(2, "['', 'layer1', 'layer1.0.conv1', 'conv2d']")...))
	s := testdev.Open(t, testdev.Name(), cudnn.CheckNumerics(true))
	x := tensor.Full(s, tensor.Float32, -1, 1, 2, 3)
	for phrase, node := range map[string]f.Part{
		"input [1 2 3] has 2 channels": f.Node("y = Conv x w", scopes),
		"[1 2 3] cannot become [7]":    f.Node("y = Reshape x seven", scopes),
		"the index 7 is outside":       f.Node("y = Gather x seven", scopes),
		"each of the 3 axes":           f.Node("y = Transpose x", f.Attribute("perm", []int{0}), scopes),
		"NaN":                          f.Node("y = Sqrt x", scopes),
	} {
		_, err := mustOpen(t, s, oneToOne(random("w", 1, 3, 1), f.Ints("seven", 7), node), Compile(compile.Markers(true))).CallMany(s, x)
		if err == nil {
			err = s.Wait(t.Context())
		}
		assert.ErrorContains(t, err, `"/y in layer1.0.conv1"`)
		assert.ErrorContains(t, err, phrase)
	}
}

func TestCloseFreesEverything(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		m, sc := mustOpen(t, s, classifier, DType(tensor.Float16)), s.Scope()
		x := tensor.Randn(sc, tensor.Float32, 1, 2, 3, 5, 5)
		y := run(t, sc, m, x)
		want := m.Forward(sc, x)
		assert.Equal(t, tensor.ChannelsLast, m.Weights["w"].Value().Layout())
		require.NoError(t, m.Close())
		assertClose(t, sc, want, y, 5e-3)
		assert.ErrorIs(t, m.Forward(sc, x).Err(), cudnn.ErrClosed)
		require.NoError(t, sc.Close())
		require.NoError(t, s.Wait(t.Context()))
		assert.Zero(t, s.Device().Stats().InUse)
	})
}

func TestTheCoreLinksNoProtobuf(t *testing.T) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("needs the go command")
	}
	list, err := exec.Command("go", "list", "-deps", "../cudnn", "../tensor", "../conv", "../batchnorm", "../nn", "../compile").Output()
	require.NoError(t, err)
	assert.Contains(t, string(list), "safednn/internal/core")
	assert.NotContains(t, string(list), "protobuf")
}
