"""The examples of the README and the manual, as they are written."""

import re
import subprocess
import sys

import pytest
from harness import ROOT
from manual import read_examples

# It inspects the kernels that reach code generation, whatever the recipe is.
SCHEDULE_CHECK = """
import numpy as np, rpcstack.tuning, tvm
from tvm import relax
from tvm.s_tir import meta_schedule as ms

builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((8, 256), "float32"))
with builder.function("main", [x]):
    with builder.dataflow():
        for shape in [(256, 128), (128, 64)]:
            x = relax.op.matmul(x, relax.const(np.ones(shape, "float32")))
            x = relax.op.nn.relu(relax.op.add(x, relax.const(np.ones(shape[1], "float32"))))
        output = builder.emit_output(x)
    builder.emit_func_output(output)
model, target = builder.get(), tvm.target.Target({{"kind": "llvm", "num-cores": 4}})
compiled_kernels, build = {{}}, tvm.tirx.build

def record_kernels(module, *arguments, **keywords):
    compiled_kernels.update((name.name_hint, each) for name, each in module.functions.items())
    return build(module, *arguments, **keywords)

tvm.tirx.build = record_kernels
{recipe}
task_names = [task.task_name for task in ms.relax_integration.extract_tasks(model, target)]
assert len(task_names) > 1 and all(name.startswith("fused_") for name in task_names), task_names
for name in task_names:
    assert compiled_kernels[name].attrs.get("tirx.is_scheduled"), f"{{name}} has no schedule"
"""


@pytest.mark.tuning_script
def test_relax_recipe_applies_schedules(tmp_path):
    (recipe,) = (each for each in read_examples("rpcstack-tuning.7") if "tune_relax" in each)
    script = SCHEDULE_CHECK.format(recipe=recipe.replace("trials_global=32", "trials_global=4"))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "model.tar").exists()


def test_readme_snippet_prints_result(stack, tmp_path):
    (snippet,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    command = [sys.executable, "-c", snippet.replace("9190", str(stack.port))]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[2. 2. 2. 2.]\n"


def test_page_references_name_existing_pages():
    pages = {path.name: path.read_text() for path in (ROOT / "man").iterdir()}
    references = {
        f"{name}.{section}"
        for text in pages.values()
        for name, section in re.findall(r"(\S*rpcstack\S*) Ns \((\d)\)", text)
    }
    assert references <= pages.keys()
    assert set(re.findall(r"\(man/(.*?)\)", (ROOT / "README.md").read_text())) == pages.keys()
