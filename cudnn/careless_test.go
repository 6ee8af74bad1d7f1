package cudnn_test

import (
	"cmp"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"reflect"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/testing/fake"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/optim"
	"github.com/safednn/safednn/tensor"
)

const (
	carelessLimit   = 32 << 20 // bytes for each device
	carelessSteps   = 60       // in a sequence
	carelessLargest = 1 << 12  // elements of a tensor that later calls may get, so that none is a long job
	carelessDepth   = 3        // of calls made for arguments and in callbacks
)

// TestCarelessSequences makes random calls with careless arguments. Any may return an error, but none may panic, hang,
// fault or leak. SAFEDNN_TEST_SEQUENCES sets how many sequences run; each is a subtest named after its seed.
func TestCarelessSequences(t *testing.T) {
	t.Setenv("SAFEDNN_DEVICE", "cpu") // for a careless Open
	t.Setenv("SAFEDNN_CACHE_DIR", t.TempDir())
	noGoroutineLeaks(t)
	counts := map[string]int{"cpu": 120, "fake": 40}
	if name := testdev.Name(); name != "cpu" {
		counts[name] = 10
	}
	for device, count := range counts {
		count, err := strconv.Atoi(cmp.Or(os.Getenv("SAFEDNN_TEST_SEQUENCES"), strconv.Itoa(count)))
		require.NoError(t, err)
		t.Run(device, func(t *testing.T) {
			var all tally
			for seed := range count {
				t.Run(strconv.Itoa(seed), func(t *testing.T) { runSequence(t, device, uint64(seed), &all) })
			}
			t.Logf("%d of %d calls on a queue succeeded", all.succeeded, all.calls)
			if all.calls > 10*carelessSteps {
				assert.Greater(t, 10*all.succeeded, all.calls, "too few calls get past the checks of their arguments")
			}
		})
	}
}

// tally counts the calls that take a queue.
type tally struct{ calls, succeeded int }

// sequence is one program's worth of calls, and all that they have returned.
type sequence struct {
	*rand.Rand
	*tally
	t        *testing.T
	onGPU    bool
	mistakes int   // one choice in this many is careless
	shape    []int // most tensors have it and this dtype, so that many calls succeed
	dtype    tensor.DType
	home     *cudnn.Stream
	foreign  *cudnn.Stream   // on another device
	queue    cudnn.Queue     // what a careful caller would use now
	values   []reflect.Value // oldest first
	tensors  []*tensor.Tensor
	scopes   []*cudnn.Scope // that stand in for a stream, and that no call gets
	depth    int
	log      []string
}

func runSequence(t *testing.T, device string, seed uint64, all *tally) {
	t.Chdir(t.TempDir()) // strings serve as paths too
	s := &sequence{Rand: rand.New(rand.NewPCG(seed, 0)), tally: all, t: t, onGPU: device != "cpu"}
	opts := []cudnn.Option{cudnn.MemoryLimit(carelessLimit), cudnn.CheckNumerics(s.oneIn(8)), cudnn.Synchronous(s.oneIn(8))}
	if device == "fake" {
		s.home = streamOnFake(t, fake.New(t, fake.Engine{}), opts...)
	} else {
		s.home = testdev.Open(t, device, opts...)
	}
	s.foreign, s.queue = testdev.Open(t, "cpu", cudnn.MemoryLimit(carelessLimit)), s.home
	s.shape = []int{2, 2, 2, 2, 2}[:2+s.IntN(4)]
	for axis := 2; axis < len(s.shape); axis++ {
		s.shape[axis] += s.IntN(3)
	}
	s.dtype = pick(s, tensor.Float32, tensor.Float32, tensor.Float32, tensor.Float32, tensor.Float16, tensor.BFloat16, tensor.Float64)
	s.mistakes = pick(s, 5, 10, 40)

	watchdog := time.AfterFunc(time.Minute, func() {
		debug.SetTraceback("all")
		panic(t.Name() + " hangs")
	})
	defer watchdog.Stop()
	defer func() {
		if r := recover(); r != nil {
			t.Errorf("panic: %v\n%s", r, debug.Stack())
		}
		if t.Failed() {
			t.Log("the last calls:\n" + strings.Join(s.log[max(len(s.log)-20, 0):], "\n"))
		}
	}()
	s.furnish()
	for range carelessSteps {
		s.step()
	}
	s.finish()
}

// furnish starts the sequence with what random calls would seldom get right: a model that trains in a graph, and its files.
func (s *sequence) furnish() {
	must := func(v any, err error) any {
		require.NoError(s.t, err)
		s.keep(reflect.ValueOf(&v).Elem())
		return v
	}
	for _, v := range []any{s.foreign.Device(), s.foreign, s.home.Device(), s.home} {
		must(v, nil)
	}
	must(s.home.Device().NewPool(2))
	model := nn.NewSequential(must(batchnorm.New(s.home, 2, batchnorm.DType(s.dtype))).(nn.Layer), nn.ReLULayer())
	if axes := len(s.shape) - 2; axes > 0 {
		newConv := []func(cudnn.Queue, int, int, int, ...conv.Option) (*conv.Layer, error){conv.NewConv1d, conv.NewConv2d, conv.NewConv3d}[axes-1]
		model.Layers = slices.Insert(model.Layers, 0, must(newConv(s.home, 2, 2, 3, conv.Same(), conv.DType(s.dtype))).(nn.Layer))
	}
	block := &nn.Residual{Body: model}
	must(block, nil)
	must(nn.NewLinear(s.home, s.shape[len(s.shape)-1], 2, nn.DType(s.dtype)))
	optimizer := must(optim.NewAdam(s.home, block)).(*optim.Optimizer)
	x := must(tensor.Randn(s.home, s.dtype, 1, s.shape...), nil).(*tensor.Tensor)
	must(s.home.Capture("step", func(sc *cudnn.Scope) error {
		y, saved := block.Train(sc, x)
		return cmp.Or(block.Backward(sc, saved, y).Err(), optimizer.Step(sc))
	}))
	if s.oneIn(2) {
		require.NoError(s.t, nn.Save(s.t.Context(), s.home, block, "a"))
	} else {
		require.NoError(s.t, optimizer.Save(s.t.Context(), s.home, "a", nil))
	}
	if !s.onGPU {
		must(tensor.WrapSlice(s.home, make([]float32, s.elements()), s.shape...), nil)
	}
}

func (s *sequence) oneIn(n int) bool { return s.IntN(n) == 0 }

func pick[T any](s *sequence, choices ...T) T { return choices[s.IntN(len(choices))] }

// step calls a function, calls a method of something that it has, or assigns to one of that thing's fields.
func (s *sequence) step() {
	if s.oneIn(3) {
		f := pick(s, exported...)
		s.call(nameOf(f), reflect.ValueOf(f))
		return
	}
	var types []reflect.Type // each is as likely as another, however many values it has
	for _, v := range s.values {
		if (v.Kind() == reflect.Func || v.NumMethod() > 0) && !slices.Contains(types, v.Type()) {
			types = append(types, v.Type())
		}
	}
	t := pick(s, types...)
	v := s.recent(func(v reflect.Value) bool { return v.Type() == t })
	switch {
	case v.Kind() == reflect.Func:
		s.call(v.Type().String(), v)
	case v.Kind() == reflect.Pointer && s.oneIn(12):
		s.callMethod(pick(s, reflect.Zero(v.Type()), reflect.New(v.Type().Elem())))
	case v.Kind() == reflect.Pointer && s.oneIn(12):
		s.assignField(v.Elem())
	default:
		s.callMethod(v)
	}
}

func (s *sequence) callMethod(v reflect.Value) {
	i := s.IntN(v.NumMethod())
	name := v.Type().Method(i).Name
	if (name == "Close" || name == "Free") && !s.oneIn(1+s.mistakes/2) {
		return // little works afterwards
	}
	results := s.call(v.Type().String()+"."+name, v.Method(i))
	if backward := v.MethodByName("Backward"); name == "Train" && backward.IsValid() && s.oneIn(2) {
		s.call(v.Type().String()+".Backward", backward, reflect.ValueOf(s.queue), results[1], results[0])
	}
}

// assignField leaves alone the fields that hold layers, as a layer inside itself recurses for ever like any function.
func (s *sequence) assignField(v reflect.Value) {
	if v.Kind() != reflect.Struct || v.NumField() == 0 {
		return
	}
	i := s.IntN(v.NumField())
	if f := v.Field(i); f.CanSet() && f.Kind() != reflect.Interface && f.Kind() != reflect.Slice {
		s.note("%v.%s is assigned", v.Type(), v.Type().Field(i).Name)
		if f.Kind() == reflect.Pointer { // such as a bias that nn.Fold has made since
			s.keep(f)
		}
		f.Set(s.value(f.Type()))
	}
}

func (s *sequence) note(format string, args ...any) {
	s.log = append(s.log, strings.Repeat("  ", s.depth)+fmt.Sprintf(format, args...))
}

// call makes up the arguments that are not given, and keeps the results. While it fails, it may change an argument
// and try again, which gets it past more checks.
func (s *sequence) call(name string, f reflect.Value, args ...reflect.Value) []reflect.Value {
	argument := func(i int) reflect.Value {
		s.depth++
		defer func() { s.depth-- }()
		return s.value(f.Type().In(i))
	}
	for i := len(args); i < f.Type().NumIn(); i++ {
		args = append(args, argument(i))
	}
	for {
		results, failed := s.invoke(name, f, args)
		if !failed || len(args) == 0 || s.oneIn(5>>min(s.depth, 2)) {
			return results
		}
		i := s.IntN(len(args))
		args[i] = argument(i)
	}
}

func (s *sequence) invoke(name string, f reflect.Value, args []reflect.Value) (results []reflect.Value, failed bool) {
	s.restrain(name, f.Type(), args)
	s.note("%s(%s)", name, describeValues(args...))
	if f.Type().IsVariadic() {
		results = f.CallSlice(args)
	} else {
		results = f.Call(args)
	}

	var failure error
	for _, v := range results {
		s.keep(v)
		if err, ok := v.Interface().(error); ok && v.Type() == errorType {
			failure = err
		} else if x, ok := v.Interface().(*tensor.Tensor); ok && x != nil && x.Device() == nil {
			failure = x.Err()
		}
	}
	s.check(failure)
	if slices.Contains(slices.Collect(f.Type().Ins()), queueType) {
		s.calls++
		if failure == nil {
			s.succeeded++
		}
	}
	return results, failure != nil
}

// restrain keeps a call within what the library can answer for.
func (s *sequence) restrain(name string, f reflect.Type, args []reflect.Value) {
	if name == "cudnn.Open" {
		args[1] = reflect.Append(args[1], reflect.ValueOf(cudnn.MemoryLimit(carelessLimit)))
	}
	// What a training pass saves belongs to its scope, and on a bare stream is left to the garbage collector.
	if slices.Contains(slices.Collect(f.Outs()), reflect.TypeFor[tensor.Saved]()) {
		if stream, ok := args[0].Interface().(*cudnn.Stream); ok {
			args[0] = reflect.ValueOf(stream.Scope())
			s.keep(args[0])
		}
	}
	// So is the gradient of a tracked input that nobody asks for.
	if name == "autograd.Train" || name == "autograd.Infer" {
		if stream, ok := args[0].Interface().(*cudnn.Stream); ok {
			s.scopes = append(s.scopes, stream.Scope())
			args[0] = reflect.ValueOf(s.scopes[len(s.scopes)-1])
		}
	}
}

// check fails the test on an error that is not the caller's fault, or that cannot be shown.
func (s *sequence) check(err error) {
	if err == nil {
		return
	}
	s.note("  = %.200v", err.Error())
	assert.NotErrorIs(s.t, err, cudnn.ErrFault)
	assert.NotErrorIs(s.t, err, cudnn.ErrNotSupported, "the arguments should have been refused, or have worked")
	assert.NotContains(s.t, fmt.Sprintf("%+v", err), "%!", "its report has a mistake in a format, or panics")
}

// keep notes the module's values within v, for later calls and for finish.
func (s *sequence) keep(v reflect.Value) {
	v = reflect.ValueOf(v.Interface()) // a copy, in case it is a field that will be assigned
	if !v.IsValid() || v.IsZero() {
		return
	}
	named := v.Type()
	if v.Kind() == reflect.Pointer {
		named = named.Elem()
	}
	isPublic := strings.Contains(named.PkgPath(), "/safednn/") && !strings.Contains(named.PkgPath(), "/internal/")
	switch x, isTensor := v.Interface().(*tensor.Tensor); {
	case isTensor:
		s.tensors = append(s.tensors, x)
		if x.Len() <= carelessLargest {
			s.values = append(s.values, v)
		}
	case v.Kind() == reflect.Slice || v.Kind() == reflect.Map:
		if kind := v.Type().Elem().Kind(); kind != reflect.Pointer && kind != reflect.Struct && kind != reflect.Interface {
			return
		}
		for _, item := range v.Seq2() {
			s.keep(item)
		}
	case v.Kind() == reflect.Func:
		s.values = append(s.values, v)
	case isPublic && (v.Kind() != reflect.Pointer || !slices.ContainsFunc(s.values, v.Equal)):
		if fields := reflect.Indirect(v); fields.Kind() == reflect.Struct {
			for field, value := range fields.Fields() {
				if field.IsExported() {
					s.keep(value)
				}
			}
		}
		s.values = append(s.values, v)
	}
}

// finish closes all that the sequence made, after which no device may have anything in use.
func (s *sequence) finish() {
	var devices []*cudnn.Device
	for _, v := range slices.Backward(s.values) {
		switch v := v.Interface().(type) {
		case *cudnn.Device:
			devices = append(devices, v)
		case io.Closer:
			s.check(v.Close())
		case interface{ Free() }:
			v.Free()
		case func():
			v()
		}
	}
	for _, sc := range s.scopes {
		s.check(sc.Close())
	}
	for _, x := range s.tensors {
		x.Free()
	}
	for _, dev := range devices {
		_ = dev.WaitTuned(s.t.Context()) // tuning has scratch; the sequence may have closed the device
		stats := dev.Stats()
		assert.Equal(s.t, []int64{0, 0, 0}, []int64{stats.Tensors, stats.InUse, stats.Reclaimed}, "tensors, bytes and garbage on %v", dev)
		assert.LessOrEqual(s.t, stats.PeakHeld, int64(carelessLimit))
		s.check(dev.Close())
		assert.Zero(s.t, dev.Stats().Held)
	}
}
