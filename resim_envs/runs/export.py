"""A policy as a file that runs without this package: `torch.export`'s format, or ONNX."""

import importlib.util
import inspect
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any, Literal

from resim_envs.runs.run_directory import FORMAT
from resim_envs.state.atomic import replace_files

ExportFormat = Literal["torch", "onnx"]
USAGE = {
    "torch": "torch.export.load({name!r}).module()(*inputs)",
    "onnx": "onnxruntime.InferenceSession({name!r}).run(None, {{input name: array}})",
}


def export_module(module: Any, inputs: tuple[Any, ...], path: Path, file_format: ExportFormat, **metadata: Any) -> None:
    """Write `module` to `path`, and beside it a JSON file with `metadata` that says how to call it.

    `inputs` are example arguments: tensors, or dicts and tuples of them, whose first dimension is the batch.
    """
    import torch
    from torch.utils import _pytree as pytree

    if file_format == "onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("--format onnx needs ONNX: pip install 'resim-envs[onnx]'")
    # torch specializes a dimension of size 1, so the example has two rows.
    inputs = pytree.tree_map(lambda tensor: torch.cat([tensor[:1], tensor[:1]]), tuple(inputs))
    batch, shapes = torch.export.Dim("batch"), torch.export.ShapesCollection()
    for tensor in pytree.tree_leaves(inputs):
        shapes[tensor] = {0: batch}
    program = torch.export.export(module.eval(), inputs, dynamic_shapes=shapes)  # type: ignore[arg-type]
    if file_format == "onnx":
        logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # about torchvision
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about torch's internals
            model: Any = torch.onnx.export(program, dynamo=True, verbose=False)
        content = model.model_proto.SerializeToString()
    else:
        torch.export.save(program, buffer := io.BytesIO())
        content = buffer.getvalue()

    def describe_tensor(tensor: Any) -> str:
        return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(['batch', *map(str, tensor.shape[1:])])}]"

    metadata["description"] = inspect.cleandoc(module.__doc__ or "")
    metadata["usage"] = USAGE[file_format].format(name=path.name)
    metadata |= {"inputs": pytree.tree_map(describe_tensor, inputs), "input_names": program.graph_signature.user_inputs}
    metadata |= {"outputs": pytree.tree_map(describe_tensor, module(*inputs))}
    text = json.dumps({"format": FORMAT} | metadata, indent=2) + "\n"
    replace_files({path: [content], path.with_name(f"{path.name}.json"): [text.encode()]})
