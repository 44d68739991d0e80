// Each kernel takes a different path through the cost model.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
__constant sampler_t border = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
__constant float table[4] = {0.1f, 2, 3, 5};
typedef struct { char tag; float3 position; long count; } Record;

__kernel void copy(__global const float4* x, __global float4* y) {
  y[get_global_id(0)] = x[get_global_id(0)];
}

__kernel void sum_texels(__read_only image2d_t x, __write_only image2d_t y, int n) {
  int2 at = (int2)(get_global_id(0), get_global_id(1));
  if (at.x >= get_image_width(y) || at.y >= get_image_height(y)) return;
  half4 sum = 0;
  for (int i = 0; i < n; ++i) sum += read_imageh(x, border, at + (int2)(i, 0));
  write_imageh(y, at, sum);
}

__kernel void triangle(__global const float* x, __global float* y) {
  float sum = 0;
  for (int i = 0; i < get_global_id(0); ++i) sum += x[i];
  y[get_global_id(0)] = sum;
}

__kernel void tree(__global const float* x, __global float* y) {
  __local float partial[64];
  int i = get_local_id(0);
  partial[i] = x[get_global_id(0)];
  for (int step = 32; step; step /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (i < step) partial[i] += partial[i + step];
  }
  if (!i) y[get_group_id(0)] = partial[0];
}

__kernel void histogram(__global const uchar* x, __global int* y) {
  int bins[64] = {0};
  for (int i = 0; i < 8; ++i) ++bins[x[get_global_id(0) * 8 + i] % 64];
  y[get_global_id(0)] = bins[get_global_id(0) % 64];
}

__kernel void branch_on_data(__global const float* x, __global float* y) {
  int i = get_global_id(0);
  if (x[i] > 0) {
    for (int k = 1; k <= 4; ++k) y[i + 1024 * k] = exp(x[i + 1024 * k]);
  } else {
    y[i] = 0;
  }
}

__kernel void arithmetic(__global const half* x, __global uchar* y, __global Record* records, int n) {
  int i = get_global_id(0);
  float4 v = vload_half4(i, x);
  v[i % 4] = dot(v, v) + table[i & 3];
  v = select(tanh(v), erf(v.wzyx), isnan(v) | (v != 1.0f)) + pow(v, v[n & 3]);
  switch (i / n) {
    case 0: vstore4(convert_uchar4_sat_rte(v), i, y); break;
    case 2: records[i].position = clamp(v.xyz, 0.0f, 6.0f); break;
    case 5: records[i].count += as_long(v.xy); break;
    default: records[i] = records[get_num_groups(0)];
  }
}

__kernel void loop_on_data(__global const int* x, __global int* y) {
  int i = get_global_id(0);
  while (x[i]) i = x[i];
  y[get_global_id(0)] = i;
}

__kernel void atomic(__global int* y) { atomic_add(y, 1); }
