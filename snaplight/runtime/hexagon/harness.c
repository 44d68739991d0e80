/* Runs a memory image's launches under qemu, and stands in for TVM's Hexagon runtime. */
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* TVMFFIAny and TVMParallelGroupEnv. */
typedef struct { int32_t type, padding; union { void *pointer; int64_t integer; }; } Any;
typedef struct { void *barrier; int32_t tasks; } Group;
enum { ANY_INTEGER = 1, ANY_POINTER = 4 };

/* The start of the image, as image.py writes it. */
typedef struct { int (*kernel)(void *, Any *, int32_t, Any *); Any *args; uint32_t count, packets; } Launch;
typedef struct { uint32_t dirt, threads, vtcm_bytes, count, finished; Launch launches[]; } Job;
static Job *job;

static _Noreturn void fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(stderr, format, values);
  exit(1);
}

/* Packets. What the runtime does for a kernel is left out: a real one would do it differently. */

static uint32_t uncounted;

static inline uint32_t packets(void) {
  uint32_t count; /* r0 = c20, qemu's own counter, for which the assembler has no name */
  __asm__ volatile(".word 0x6a14c000\n %0 = r0" : "=r"(count) : : "r0", "memory");
  return count;
}

#define UNCOUNTED(work) do { uint32_t start = packets(); work; uncounted += packets() - start; } while (0)

/* Memory. */

enum { ALIGNMENT = 2048, VECTOR = 128 }; /* bytes: kHexagonAllocAlignment, and an HVX register */

static uint32_t round_up(uint32_t size, uint32_t step) { return (size + step - 1) / step * step; }

/* The size is kept in front of the block. */
static void *allocate(uint32_t size) {
  char *block = aligned_alloc(ALIGNMENT, round_up(size, ALIGNMENT) + 2 * ALIGNMENT);
  if (!block) fail("no memory for %u bytes", size);
  *(uint32_t *)block = size;
  return memset(block + ALIGNMENT, job->dirt, size + VECTOR);
}

static uint32_t release(unsigned char *data) {
  uint32_t size = *(uint32_t *)(data - ALIGNMENT);
  for (int i = 0; i < VECTOR; i++)
    if (data[size + i] != job->dirt) fail("it wrote past the end of a scratch buffer of %u bytes", size);
  free(data - ALIGNMENT);
  return size;
}

static void *allocate_workspace(int device, int id, uint64_t size, int code, int bits) {
  void *data;
  UNCOUNTED(data = allocate(size));
  return data;
}

static int free_workspace(int device, int id, void *data) {
  UNCOUNTED(release(data));
  return 0;
}

static uint32_t vtcm_used, vtcm_peak;

static void allocate_vtcm(Any *args, Any *result) {
  uint64_t size = args[3].integer / 8;
  for (int axis = 0; axis < args[5].integer; axis++) size *= ((int64_t *)args[6].pointer)[axis];
  if (vtcm_used + size > job->vtcm_bytes)
    fail("it needs %llu bytes of VTCM, but the chip has %u", vtcm_used + size, job->vtcm_bytes);
  vtcm_used += round_up(size, VECTOR);
  if (vtcm_used > vtcm_peak) vtcm_peak = vtcm_used;
  *result = (Any){.type = ANY_POINTER, .integer = (uintptr_t)allocate(size)};
}

static void free_vtcm(Any *args, Any *result) { vtcm_used -= round_up(release(args[3].pointer), VECTOR); }

/* Threads. Tasks run one after another, but each keeps its VTCM until all end, as if they ran at once. */

static int in_parallel;

static int launch_parallel(int (*task)(int, Group *, void *), void *closure, int tasks) {
  Group group = {0, tasks ? tasks : job->threads};
  uint32_t before = vtcm_peak = vtcm_used;
  int failed = 0;
  in_parallel = 1;
  for (int number = 0; number < group.tasks; number++) {
    failed |= task(number, &group, closure);
    vtcm_used = vtcm_peak;
  }
  in_parallel = 0;
  vtcm_used = before;
  return failed;
}

/* DMA. A copy spoils its destination when it starts, and happens only when a wait requires it. */

enum { QUEUES = 10, MOST_DMA_BYTES = 0xFFFFFF }; /* MAX_DMA_QUEUES and DESC_LENGTH_MASK in TVM */
typedef struct Copy { struct Copy *next; void *to, *from; uint32_t size, group; } Copy;
typedef struct { Copy *first, *last; uint32_t groups; int in_group; } Queue;
static Queue queues[QUEUES];

static Queue *queue_of(Any *args) {
  if (in_parallel) fail("it uses DMA in a parallel loop, but TVM's DMA queues are not thread-safe");
  if ((uint64_t)args[0].integer >= QUEUES) fail("there is no DMA queue %lld", args[0].integer);
  return &queues[args[0].integer];
}

static void dma_copy(Any *args, Any *result) {
  Queue *queue = queue_of(args);
  if (args[3].integer < 1 || args[3].integer > MOST_DMA_BYTES) fail("DMA cannot copy %lld bytes", args[3].integer);
  if (!args[1].pointer || !args[2].pointer) fail("DMA cannot copy through a null pointer");
  Copy *copy = malloc(sizeof *copy);
  *copy = (Copy){0, args[1].pointer, args[2].pointer, args[3].integer, queue->groups};
  memset(copy->to, job->dirt, copy->size);
  *(queue->first ? &queue->last->next : &queue->first) = copy;
  queue->last = copy;
  queue->groups += !queue->in_group;
}

static void dma_wait(Any *args, Any *result) {
  Queue *queue = queue_of(args);
  if (queue->in_group) fail("it waits for DMA inside a group");
  if (args[1].integer < 0) fail("it waits for %lld DMA groups", args[1].integer);
  for (Copy *copy; (copy = queue->first) && queue->groups - copy->group > args[1].integer; free(copy)) {
    memcpy(copy->to, copy->from, copy->size);
    queue->first = copy->next;
  }
}

static void dma_start_group(Any *args, Any *result) {
  if (queue_of(args)->in_group++) fail("it starts a DMA group inside another");
}

static void dma_end_group(Any *args, Any *result) {
  Queue *queue = queue_of(args);
  if (!queue->in_group || !queue->first || queue->last->group != queue->groups) fail("it ends an empty DMA group");
  queue->in_group = 0;
  queue->groups++;
}

/* Packed calls. */

typedef void Service(Any *args, Any *result);

static void set_device(Any *args, Any *result) {}

static Service *service_named(const char *name) {
  static const struct { const char *name; Service *service; } services[] = {
      {"__tvm_set_device", set_device},
      {"device_api.hexagon.alloc_nd", allocate_vtcm},
      {"device_api.hexagon.free_nd", free_vtcm},
      {"device_api.hexagon.dma_copy", dma_copy},
      {"device_api.hexagon.dma_wait", dma_wait},
      {"device_api.hexagon.dma_start_group", dma_start_group},
      {"device_api.hexagon.dma_end_group", dma_end_group},
  };
  for (size_t i = 0; i < sizeof services / sizeof *services; i++)
    if (!strcmp(name, services[i].name)) return services[i].service;
  fail("it calls %s, which the emulator does not have", name);
}

static int look_up(void *module, const char *name, Service **service) {
  *service = service_named(name);
  return 0;
}

static int initialise_once(void **handle, int (*initialise)(void **)) {
  if (!*handle) UNCOUNTED(initialise(handle));
  return 0;
}

static int call(Service *service, Any *args, int32_t count, Any *result) {
  UNCOUNTED(*result = (Any){.type = ANY_INTEGER}; service(args, result));
  return 0;
}

/* TVM's objects reach the runtime through these pointers, which they define weakly. */
void *__TVMFFIEnvModLookupFromImports = look_up, *__TVMFFIHandleInitOnce = initialise_once;
void *__TVMFFIFunctionCall = call, *__TVMBackendParallelLaunch = launch_parallel;
void *__TVMBackendAllocWorkspace = allocate_workspace, *__TVMBackendFreeWorkspace = free_workspace;

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  for (int i = 0; i < count; i++)
    if (parts[i]) fputs(parts[i], stderr);
}

/* Running. */

static __attribute__((noinline)) void dirty_stack(void) {
  char below[1 << 15];
  memset(below, job->dirt, sizeof below);
  __asm__ volatile("" : : "r"(below) : "memory");
}

static void run(Launch *launch) {
  Any result = {0};
  dirty_stack();
  uncounted = 0;
  uint32_t start = packets();
  if (launch->kernel(0, launch->args, launch->count, &result)) exit(1);
  launch->packets = packets() - start - uncounted;
  for (int i = 0; i < QUEUES; i++)
    if (queues[i].first) fail("it ends without waiting for DMA queue %d", i);
}

/* harness IMAGE ADDRESS BYTES */
int main(int count, char **words) {
  void *address = (void *)strtoul(words[2], 0, 10);
  job = mmap(address, strtoul(words[3], 0, 10), PROT_READ | PROT_WRITE, MAP_SHARED, open(words[1], O_RDWR), 0);
  if (job != address) fail("the emulator could not map %s bytes", words[3]);
  for (; job->finished < job->count; job->finished++) run(&job->launches[job->finished]);
  return 0;
}
