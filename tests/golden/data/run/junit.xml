<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="conformance" time="1.571" tests="15" failures="10" errors="0" skipped="0">
  <testsuite name="backend:golden_backend" time="1.571" tests="15" failures="10" errors="0" skipped="0">
    <properties>
      <property name="adapter" value="default device" />
      <property name="seed" value="0" />
      <property name="pass" value="2" />
      <property name="value" value="5" />
    </properties>
    <testcase classname="conformance" name="the run is complete and judged cases on the GPU" />
    <testcase classname="Abs" name="Abs value when a side&gt;=2049, elements&gt;=65, input 0 has negatives, input 0 has several elements, rank&gt;=1">
      <failure type="value" message="every element">   case | Abs(float32[5001]), opset 13
   when | a side&gt;=2049, elements&gt;=65, input 0 has negatives, input 0 has several elements, rank&gt;=1
  wrong | all of output_0[5001]
  worst | at [7]: got 1.5855143, wanted 0.58551425, allowed 0
  first | cases/01-abs.jsonc:9
 repeat | conformance run run/findings/abs-value-a-side-2049-elements-65-input-0-has-f6b517.jsonc --target backend:golden_backend</failure>
    </testcase>
    <testcase classname="Ceil" name="Ceil value when after other cases">
      <failure type="value" message="every element">   case | Ceil(float32[2, 2]), opset 21
   when | after other cases
  wrong | all of output_0[2, 2]
  worst | at [0, 0]: got 2, wanted 1, allowed 0
   note | fails only after 1 other case, which the reproducer holds
  first | cases/04-ceil.jsonc:8
 repeat | conformance run run/findings/ceil-value-after-other-cases-250a24.jsonc --target backend:golden_backend</failure>
    </testcase>
    <testcase classname="Floor" name="Floor value when a side&gt;=2049, elements&gt;=65, input 0 has several elements, rank&gt;=1">
      <failure type="value" message="every element">   case | Floor(float32[4097]), opset 13
   when | a side&gt;=2049, elements&gt;=65, input 0 has several elements, rank&gt;=1
  wrong | all of output_0[4097]
  worst | at [0]: got 1, wanted 0, allowed 0
  first | cases/02-floor.jsonc:9
 repeat | conformance run run/findings/floor-value-a-side-2049-elements-65-input-0-has-1af0b1.jsonc --target backend:golden_backend</failure>
    </testcase>
    <testcase classname="Mul+Relu" name="Mul+Relu value when with Mul, with Relu">
      <failure type="value" message="every element">   case | Mul(float32[], float32[]), opset 21
        | Relu(m), opset 21
   when | with Mul, with Relu
  wrong | all of y[]
  worst | at []: got 2, wanted 1, allowed 1.19e-07 (off by 8.39e+06 times that)
  first | cases/05-mul.jsonc:12
 repeat | conformance run run/findings/mul-relu-value-with-mul-with-relu-34f076.jsonc --target backend:golden_backend</failure>
    </testcase>
    <testcase classname="Softsign" name="Softsign value">
      <failure type="value" message="every element">   case | Softsign(float32[]), opset 7
  wrong | all of output_0[]
  worst | at []: got 1.5, wanted 0.5, allowed 2.09e-07 (off by 4.79e+06 times that)
  first | cases/06-softsign.jsonc:9
 repeat | conformance run run/findings/softsign-value-2f4503.jsonc --target backend:golden_backend</failure>
    </testcase>
    <testcase classname="Ceil" name="Ceil pass">
      <system-out>1 case</system-out>
    </testcase>
    <testcase classname="Neg" name="Neg pass">
      <system-out>1 case</system-out>
    </testcase>
    <testcase classname="Neg" name="Neg (cases/00-neg.jsonc:8)" />
    <testcase classname="Abs" name="Abs (cases/01-abs.jsonc:9)">
      <failure type="value" message="wrong values" />
    </testcase>
    <testcase classname="Floor" name="Floor (cases/02-floor.jsonc:9)">
      <failure type="value" message="wrong values" />
    </testcase>
    <testcase classname="Ceil" name="Ceil (cases/03-ceil.jsonc:8)" />
    <testcase classname="Ceil" name="Ceil (cases/04-ceil.jsonc:8)">
      <failure type="value" message="wrong values" />
    </testcase>
    <testcase classname="Mul+Relu" name="graph (cases/05-mul.jsonc:12)">
      <failure type="value" message="wrong values" />
    </testcase>
    <testcase classname="Softsign" name="Softsign (cases/06-softsign.jsonc:9)">
      <failure type="value" message="wrong values" />
    </testcase>
  </testsuite>
</testsuites>
