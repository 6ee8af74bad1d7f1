package kernels

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// argumentPrelude names the struct that a kernel takes, and sorts its members as jit.WordType does.
const argumentPrelude = `
template <class P, class... Maps> __device__ P parameter_of(void (*)(P, Maps...));
template <class M> constexpr bool is_pointer = false;
template <class M> constexpr bool is_pointer<M*> = true;
template <class M> constexpr bool is_double = false;
template <> constexpr bool is_double<double> = true;
template <class M> constexpr bool is_integer = false;
template <> constexpr bool is_integer<long long> = true;
template <> constexpr bool is_integer<unsigned long long> = true;
template <class M> __device__ M value_of(M);
typedef decltype(parameter_of(%s)) Struct;
__device__ Struct& given();
static_assert(sizeof(Struct) == 8 * %d, "the struct does not have the %[2]d words that Go gives");
`

// argumentAssertions is C++ that compiles, in a namespace after a kernel, only if its struct is exactly these words.
func argumentAssertions(kernel string, words []jit.Word) string {
	text := fmt.Appendf(nil, argumentPrelude, kernel, len(words))
	for i, w := range words {
		text = fmt.Appendf(text, "static_assert(__INTADDR__(&((Struct*)0)->%s) == 8 * %d, \"Go gives %[1]s as word %[2]d\");\n", w.Path, i)
		text = fmt.Appendf(text, "static_assert(is_%s<decltype(value_of(given().%s))>, \"Go gives %[2]s the type %[1]s\");\n", w.Type, w.Path)
	}
	return string(text)
}

func TestPlantedArgumentMismatchesAreCaught(t *testing.T) {
	if compiler == nil {
		t.Skip("needs SAFEDNN_TEST_CUDA")
	}
	var launch jit.Launch
	var right []jit.Word
	spy := cards[2].library(1)
	spy.Inspect = func(k jit.Launch, words []jit.Word) error {
		launch, right = k, words
		return nil
	}
	k := keyOf(op.Random, op.Uniform, 0, operands{op.Out: nchw(op.Float32, 5)})
	_, err := spy.Lower(&k)
	require.NoError(t, err)
	compare := func(k jit.Launch, words []jit.Word) error {
		_, err := compiler.compile(job{&text{Launch: k, assertions: map[string]bool{argumentAssertions(k.Name, words): true}}, cards[2]})
		return err
	}
	require.NoError(t, compare(launch, right))

	at := func(path string) int { return slices.IndexFunc(right, func(w jit.Word) bool { return w.Path == path }) }
	changed := func(change func([]jit.Word)) []jit.Word {
		words := slices.Clone(right)
		change(words)
		return words
	}
	swapped := func(a, b string) []jit.Word {
		return changed(func(w []jit.Word) { w[at(a)], w[at(b)] = w[at(b)], w[at(a)] })
	}
	for message, words := range map[string][]jit.Word{
		"Go gives s1 as word 2":                 swapped("s0", "s1"),
		"Go gives walk.jump[3].period.shift as": swapped("walk.jump[3].period.magic", "walk.jump[3].period.shift"),
		"Go gives s0 as word 1":                 slices.Delete(slices.Clone(right), at("seed"), at("seed")+1),
		"the struct does not have the":          right[:len(right)-1],
		"Go gives s0 the type integer":          changed(func(w []jit.Word) { w[at("s0")].Type = jit.Integer }),
		"Go gives out the type integer":         changed(func(w []jit.Word) { w[at("out")].Type = jit.Integer }),
		`has no member "length"`:                changed(func(w []jit.Word) { w[at("n")].Path = "length" }),
	} {
		assert.Contains(t, fmt.Sprintf("%+v", compare(launch, words)), message)
	}
}

func TestFieldsHaveTheTypesOfTheirValues(t *testing.T) {
	words, err := jit.Fields{"n", 3, "x", jit.Fields{"data", op.X, "s", []any{0.5, jit.Scalar(5), jit.Seed(), jit.Null(), true}}}.Words()
	require.NoError(t, err)
	var got []string
	for _, w := range words {
		got = append(got, w.Path+" "+string(w.Type))
	}
	assert.Equal(t, "n integer, x.data pointer, x.s[0] double, x.s[1] double, x.s[2] integer, x.s[3] pointer, x.s[4] integer", strings.Join(got, ", "))

	for _, bad := range []jit.Fields{{"n"}, {3, 4}, {"n", float32(1)}, {"n", nil}} {
		_, err := bad.Words()
		assert.Error(t, err, "%v", bad)
	}
}
