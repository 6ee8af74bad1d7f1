// Package replay reads case files, runs them through the public operators, and compares the results with the CPU's.
package replay

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/safednn/safednn/internal/casefile"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// MaxSize is the most bytes that a case file may have.
const MaxSize = 1 << 20

// Parse reads a case, or an error report that holds one. Whether the operation is valid is left to running it.
func Parse(r io.Reader) (*casefile.Case, error) {
	c, err := parse(r)
	if err != nil {
		return nil, errs.New(errs.ErrArgument, "%w", err)
	}
	return c, nil
}

func parse(r io.Reader) (*casefile.Case, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if err != nil {
		return nil, err
	}
	if len(data) > MaxSize {
		return nil, errors.New("the case is over the limit of 1 MiB: it holds only shapes and settings, and tensors go in the file for -in")
	}
	if data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data); err != nil {
		return nil, err
	}
	if _, rest, found := bytes.Cut(data, []byte("replay: {")); found && !json.Valid(data) {
		var object json.RawMessage
		data = slices.Concat([]byte("{"), rest)
		if json.NewDecoder(bytes.NewReader(data)).Decode(&object) == nil {
			data = object // a stack may follow it
		}
	}
	var logged struct{ Error struct{ Case string } } // a line from log/slog's JSON handler
	if json.Unmarshal(data, &logged) == nil && logged.Error.Case != "" {
		data = []byte(logged.Error.Case)
	}
	if err := checkSyntax(data); err != nil {
		return nil, err
	}
	c := &casefile.Case{Version: 1, DType: op.Float32.String(), Layout: op.ChannelsFirst.String(), Bias: true}
	fields, err := decodeStruct(data, c)
	if err != nil {
		return nil, err
	}
	return c, cmp.Or(checkKeys(c, fields), checkOperands(c))
}

func checkSyntax(data []byte) error {
	syntax, bad := errors.AsType[*json.SyntaxError](json.Unmarshal(data, new(json.RawMessage)))
	switch {
	case len(bytes.TrimSpace(data)) == 0:
		return errors.New(`the case is empty: save the line that starts with "replay:" in an error's report`)
	case bad && !bytes.ContainsRune(data, '{'):
		return errors.New(`the case is not JSON, and holds no line that starts with "replay:": print the error with %+v, which has one`)
	case bad:
		before := data[:syntax.Offset]
		return fmt.Errorf("the case is not JSON: line %d, at the end of %q: %w",
			1+bytes.Count(before, []byte("\n")), before[max(0, len(before)-30):], syntax)
	}
	return nil
}

// eachKey calls f for the members of a JSON object. Unlike json.Unmarshal it refuses a key that comes twice.
func eachKey(data []byte, f func(key string, value json.RawMessage) error) error {
	d := json.NewDecoder(bytes.NewReader(data))
	if open, _ := d.Token(); open != json.Delim('{') {
		return fmt.Errorf("%.40q must be one JSON object", bytes.TrimSpace(data))
	}
	for seen := map[string]bool{}; d.More(); {
		token, err := d.Token()
		key, value := fmt.Sprint(token), json.RawMessage{}
		if err = cmp.Or(err, d.Decode(&value)); seen[key] {
			err = errors.New("it comes twice: keep one")
		}
		seen[key] = true
		if err == nil {
			err = f(key, value)
		}
		if err != nil {
			return fmt.Errorf("key %.40q: %w", key, err)
		}
	}
	return nil
}

// decodeStruct fills in a struct by its exact JSON names, and returns the fields that were given.
func decodeStruct(data []byte, into any) (map[string]reflect.StructField, error) {
	v := reflect.ValueOf(into).Elem()
	known, given := map[string]reflect.StructField{}, map[string]reflect.StructField{}
	for field := range v.Type().Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		known[name] = field
	}
	return given, eachKey(data, func(key string, value json.RawMessage) error {
		field, ok := known[key]
		if !ok {
			return fmt.Errorf("it is unknown: the keys are %s", strings.Join(slices.Sorted(maps.Keys(known)), ", "))
		}
		given[key] = field
		if _, err := json.Number(value).Int64(); err == nil && field.Tag.Get("for") != "" && field.Type.Kind() == reflect.Slice {
			value = fmt.Appendf(nil, "[%s]", value) // one number for all axes
		}
		return decodeValue(value, v.FieldByIndex(field.Index).Addr().Interface())
	})
}

func decodeValue(value json.RawMessage, into any) error {
	want, ok := "true or false", string(value) != "null"
	switch into := into.(type) {
	case *map[string]casefile.Override:
		*into = map[string]casefile.Override{}
		return eachKey(value, func(name string, value json.RawMessage) error {
			var v casefile.Override
			_, err := decodeStruct(value, &v)
			(*into)[name] = v
			return err
		})
	case *[]casefile.Step:
		var steps []json.RawMessage
		if !ok || json.Unmarshal(value, &steps) != nil {
			return fmt.Errorf(`its value is %.40q, but must be a list of steps, such as [{"fn": "gelu", "in": ["result"]}]`, value)
		}
		for i, step := range steps {
			*into = append(*into, casefile.Step{})
			if _, err := decodeStruct(step, &(*into)[i]); err != nil {
				return fmt.Errorf("step %d: %w", i, err)
			}
		}
		return nil
	case *[]int:
		want = fmt.Sprintf("a list of at most %d whole numbers, such as [1, 3]", op.MaxRank)
		ok = !bytes.Contains(value, []byte("null")) && bytes.Count(value, []byte(",")) < op.MaxRank
	case *[]string:
		want = `a list of names, such as ["dx"]`
	case *string:
		want = "a string"
	case *int, **int:
		want = "a whole number"
	case **float64:
		want = "a number"
	}
	if !ok || json.Unmarshal(value, into) != nil {
		return fmt.Errorf("its value is %.40q, but must be %s", value, want)
	}
	return nil
}

func oneOf(key, value string, choices ...string) error {
	if slices.Contains(choices, value) {
		return nil
	}
	return fmt.Errorf("key %q: %.40q is not one of %s", key, value, strings.Join(choices, ", "))
}

func checkForm(dtype, layout string) error {
	var dtypes []string
	for t := op.Float32; t.Size() > 0; t++ {
		dtypes = append(dtypes, t.String())
	}
	return cmp.Or(oneOf("dtype", dtype, dtypes...), oneOf("layout", layout, op.ChannelsFirst.String(), op.ChannelsLast.String()))
}

func checkKeys(c *casefile.Case, given map[string]reflect.StructField) error {
	if c.Version != 1 {
		return fmt.Errorf(`key "version": it is %d, and this safednn reads version 1`, c.Version)
	}
	for _, key := range []string{"op", "input", "weight"} {
		if _, ok := given[key]; !ok && (key != "weight" || c.Op == casefile.Conv || c.Op == casefile.ConvTranspose) {
			return fmt.Errorf(`key %q is missing: the smallest case is {"op": "conv", "input": [1, 3, 8, 8], "weight": [4, 3, 3, 3]}`, key)
		}
	}
	if err := cmp.Or(oneOf("op", c.Op, casefile.Conv, casefile.ConvTranspose, casefile.BatchNorm), checkForm(c.DType, c.Layout)); err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(given)) {
		if family := given[key].Tag.Get("for"); !strings.HasPrefix(c.Op, family) {
			return fmt.Errorf("key %q: it is for %s, and the op is %s: remove it", key, family, c.Op)
		}
	}
	if c.Groups != nil && *c.Groups == 0 {
		return errors.New(`key "groups": it is 0, and must be at least 1`)
	}
	if len(c.Epilogue) > 0 && (c.Backward || c.Training) {
		return errors.New(`key "epilogue": it is for inference, and goes with neither "backward" nor "training"`)
	}
	if len(c.Prologue) > 0 && (c.Backward || c.Op != casefile.Conv) {
		return errors.New(`key "prologue": it goes with neither "backward" nor "conv_transpose"`)
	}
	for _, word := range c.Prologue {
		if err := oneOf("prologue", word, casefile.Names[op.Scale], casefile.Names[op.Shift], casefile.Rectify); err != nil {
			return err
		}
	}
	if c.KeepOwn && len(c.Epilogue) == 0 {
		return errors.New(`key "keep_result": it needs an "epilogue"`)
	}
	if _, err := c.Steps(); err != nil {
		return fmt.Errorf(`key "epilogue": %w`, err)
	}
	return nil
}

func checkOperands(c *casefile.Case) (err error) {
	var names, optional []string
	for s, name := range casefile.Names {
		if name == "" {
			continue
		}
		names = append(names, name)
		if c.CanOmit(op.Slot(s)) {
			optional = append(optional, name)
		}
	}
	for _, name := range c.Omit {
		err = cmp.Or(err, oneOf("omit", name, optional...))
	}
	for _, name := range c.Accumulate {
		err = cmp.Or(err, oneOf("accumulate", name, "dx", "dweight", "dbias"))
	}
	for _, name := range slices.Sorted(maps.Keys(c.Operands)) {
		err = cmp.Or(err, oneOf("operands", name, names...))
		if bad := checkOverride(c, name); bad != nil && err == nil {
			err = fmt.Errorf(`key "operands": key %q: %w`, name, bad)
		}
	}
	return err
}

func checkOverride(c *casefile.Case, name string) error {
	v := c.Operands[name]
	switch {
	case v.Offset < 0 || v.Offset > MaxSize:
		return fmt.Errorf(`key "offset": it is %d, and must be from 0 to %d`, v.Offset, MaxSize)
	case v.SameAs == "":
		return checkForm(cmp.Or(v.DType, c.DType), cmp.Or(v.Layout, c.Layout))
	case !slices.Contains([]string{"y", "dx", "dresidual", "result"}, name) || !reflect.DeepEqual(v, casefile.Override{SameAs: v.SameAs}):
		return errors.New(`key "same_as": it is for y, dx, dresidual and result, and goes with no other key`)
	case v.SameAs == "residual" && !c.Residual || v.SameAs == "dy" && !c.Backward:
		return fmt.Errorf(`key "same_as": the case has no %s`, v.SameAs)
	}
	return oneOf("same_as", v.SameAs, "x", "residual", "dy")
}
