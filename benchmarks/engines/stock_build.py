"""Compiles with TVM 0.27's own pipelines, and the least repairs that make their output correct."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import onnx
import tvm
import tvm_ffi
from onnx import numpy_helper
from tvm import relax, s_tir, tirx, topi
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.transform.legalize_ops import adreno as adreno_legalization
from tvm.tirx.compilation_pipeline import PIPELINE_MAP

_REPAIRED = "stock-adreno-repaired"


def has_texture_rules(model: onnx.ModelProto) -> bool:
    """The texture pipeline divides by zero on a depthwise conv, and is wrong on some other grouped ones."""
    attributes = (attribute for node in model.graph.node for attribute in node.attribute)
    return not any(attribute.name == "group" and attribute.i > 1 for attribute in attributes)


def build(model: onnx.ModelProto) -> Any:
    """An fp16 executable: on textures where TVM has rules for the model, and otherwise on buffers."""
    textures = has_texture_rules(model)
    target = tvm.target.Target(
        "qcom/adreno-opencl-texture" if textures else "qcom/adreno-opencl", host="llvm"
    )
    backend = relax.backend.adreno if textures else relax.backend.gpu_generic
    module = from_onnx(_in_fp16(model))
    with _repairs():
        return tvm.compile(
            module,
            target,
            relax_pipeline=backend.get_default_pipeline(target),
            tir_pipeline=_REPAIRED if textures else "default",
        )


def _in_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """With fp16 weights, inputs and outputs, and so fp16 sums."""
    half = onnx.ModelProto()
    half.CopyFrom(model)
    graph = half.graph
    constants = [attribute.t for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *constants):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
            )
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return half


@contextmanager
def _repairs() -> Iterator[None]:
    with (
        mock.patch.dict(PIPELINE_MAP, {_REPAIRED: _tir_pipeline}),
        mock.patch.object(adreno_legalization, "conv2d_NCHWc_OIHWo", _legalize_conv),
    ):
        yield


def _tir_pipeline() -> tuple[Any, Any, Any]:
    """TVM's "adreno" pipeline lacks its two finalisers, and broadcasts one lane over each stored texel."""
    _, finalize_host, finalize_device = PIPELINE_MAP["s_tir"]()
    passes = [s_tir.backend.adreno.transform.TextureFlatten(), _retype_stores, PIPELINE_MAP["adreno"]()]
    return tvm.transform.Sequential(passes), finalize_host, finalize_device


@tirx.transform.prim_func_pass(opt_level=0)
def _retype_stores(function: tirx.PrimFunc, _module: tvm.IRModule, _context: Any) -> tirx.PrimFunc:
    def retype(call: tvm.ir.Call) -> tvm.ir.Call:
        if getattr(call.op, "name", "").endswith("texture2d_store"):
            return tvm.ir.Call(call.op, call.args, ret_ty=tvm.ir.PrimType("int32"))
        return call

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, retype)))


def _legalize_conv(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's own leaves out the result's dtype, so that only fp32 convs compile."""
    attributes = call.attrs
    return builder.call_te(
        topi.nn.conv2d_NCHWc_OIHWo,
        *call.args,
        stride=attributes.strides,
        padding=attributes.padding,
        dilation=attributes.dilation,
        layout=attributes.data_layout,
        out_layout=attributes.out_layout,
        out_dtype="float16",
        ty_args=call.ty_args,
        primfunc_name_hint="conv2d_NCHWc_OIHWo",
    )
