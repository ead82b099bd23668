"""What the compiler can check about headers that the other tests do not meet."""

import subprocess
from pathlib import Path

import torch

CSRC = Path(__file__).parents[2] / "csrc"

SAME_LAYOUT = """
#include <ATen/dlpack.h>
#include <cstddef>
#include "bindings/dlpack.h"
using namespace octavo::dlpack;
#define SAME(Ours, ours, Theirs, theirs) \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs));
static_assert(sizeof(Tensor) == sizeof(DLTensor) && kMajorVersion == DLPACK_MAJOR_VERSION);
SAME(Tensor, data, DLTensor, data)
SAME(Tensor, device_type, DLTensor, device.device_type)
SAME(Tensor, device_id, DLTensor, device.device_id)
SAME(Tensor, ndim, DLTensor, ndim)
SAME(Tensor, code, DLTensor, dtype.code)
SAME(Tensor, bits, DLTensor, dtype.bits)
SAME(Tensor, shape, DLTensor, shape)
SAME(Tensor, strides, DLTensor, strides)
SAME(Tensor, byte_offset, DLTensor, byte_offset)
SAME(ExchangeApi, major, DLPackExchangeAPI, header.version.major)
SAME(ExchangeApi, view_of, DLPackExchangeAPI, dltensor_from_py_object_no_sync)
SAME(ExchangeApi, current_stream, DLPackExchangeAPI, current_work_stream)
static_assert(+kCpu == kDLCPU && +kCuda == kDLCUDA && +kCudaHost == kDLCUDAHost);
static_assert(+kRocm == kDLROCM && +kRocmHost == kDLROCMHost);
static_assert(+kInt == kDLInt && +kUInt == kDLUInt && +kFloat == kDLFloat && +kBfloat == kDLBfloat);
static_assert(+kE4m3fn == kDLFloat8_e4m3fn && +kE5m2 == kDLFloat8_e5m2);
"""


def test_our_dlpack_structs_match_the_header_that_torch_ships():
    headers = f"-I{CSRC}", f"-I{Path(torch.__file__).parent / 'include'}"
    command = ["c++", "-std=c++17", "-fsyntax-only", *headers, "-xc++", "-"]
    result = subprocess.run(command, input=SAME_LAYOUT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
