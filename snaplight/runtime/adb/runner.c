/* Makes the OpenCL calls that arrive on standard input, and answers each on standard output.
 *
 *     runner CACHE_FOLDER LIBRARY...
 *
 * session.py is the other end, and decides everything. Both ends are little-endian.
 * A request is four 64-bit words (operation, milliseconds allowed, count of words, count of bytes), then its
 * words and its bytes. A reply is a status and a count of bytes, then the result or the cause of the failure.
 */
#define _XOPEN_SOURCE 700

#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>
#include <utime.h>

typedef uint64_t word;
typedef uint32_t u32;
typedef void *handle;

/* As much of OpenCL 1.2 as is used, so that no header is needed. */

enum {
  QUEUE_PROFILING = 2,
  PROGRAM_BINARY_SIZES = 0x1165,
  PROGRAM_BINARIES = 0x1166,
  PROGRAM_BUILD_LOG = 0x1183,
  KERNEL_NUM_ARGS = 0x1191,
  KERNEL_WORK_GROUP_SIZE = 0x11B0,
  KERNEL_LOCAL_MEM_SIZE = 0x11B2,
  BUFFER_REGION = 0x1220,
  PROFILING_START = 0x1282,
  PROFILING_END = 0x1283,
  INVALID_VALUE = -30
};

typedef struct {
  u32 type;
  size_t width, height, depth, layers, row_pitch, slice_pitch;
  u32 mip_levels, samples;
  handle buffer;
} ImageLayout;

#define FUNCTIONS(F)                                                                                        \
  F(int, clGetPlatformIDs, (u32, handle *, u32 *))                                                          \
  F(int, clGetPlatformInfo, (handle, u32, size_t, void *, size_t *))                                        \
  F(int, clGetDeviceIDs, (handle, word, u32, handle *, u32 *))                                              \
  F(int, clGetDeviceInfo, (handle, u32, size_t, void *, size_t *))                                          \
  F(handle, clCreateContext, (const intptr_t *, u32, const handle *, void *, void *, int *))                \
  F(handle, clCreateCommandQueue, (handle, handle, word, int *))                                            \
  F(handle, clCreateProgramWithSource, (handle, u32, const char **, const size_t *, int *))                 \
  F(handle, clCreateProgramWithBinary, (handle, u32, handle *, size_t *, char **, int *, int *))            \
  F(int, clBuildProgram, (handle, u32, const handle *, const char *, void *, void *))                       \
  F(int, clGetProgramInfo, (handle, u32, size_t, void *, size_t *))                                         \
  F(int, clGetProgramBuildInfo, (handle, handle, u32, size_t, void *, size_t *))                            \
  F(handle, clCreateKernel, (handle, const char *, int *))                                                  \
  F(int, clGetKernelInfo, (handle, u32, size_t, void *, size_t *))                                          \
  F(int, clGetKernelWorkGroupInfo, (handle, handle, u32, size_t, void *, size_t *))                         \
  F(int, clSetKernelArg, (handle, u32, size_t, const void *))                                               \
  F(handle, clCreateBuffer, (handle, word, size_t, void *, int *))                                          \
  F(handle, clCreateSubBuffer, (handle, word, u32, const void *, int *))                                    \
  F(handle, clCreateImage, (handle, word, const u32 *, const ImageLayout *, void *, int *))                 \
  F(int, clEnqueueReadBuffer, (handle, handle, u32, size_t, size_t, void *, u32, void *, void *))           \
  F(int, clEnqueueWriteBuffer, (handle, handle, u32, size_t, size_t, void *, u32, void *, void *))          \
  F(int, clEnqueueReadImage,                                                                                \
    (handle, handle, u32, size_t *, size_t *, size_t, size_t, void *, u32, void *, void *))                 \
  F(int, clEnqueueWriteImage,                                                                               \
    (handle, handle, u32, size_t *, size_t *, size_t, size_t, void *, u32, void *, void *))                 \
  F(int, clEnqueueNDRangeKernel, (handle, handle, u32, size_t *, size_t *, size_t *, u32, void *, void *))  \
  F(int, clGetEventProfilingInfo, (handle, u32, size_t, void *, size_t *))                                  \
  F(int, clFinish, (handle))                                                                                \
  F(int, clReleaseEvent, (handle))                                                                          \
  F(int, clReleaseKernel, (handle))                                                                         \
  F(int, clReleaseProgram, (handle))                                                                        \
  F(int, clReleaseMemObject, (handle))

#define DECLARE(result, name, parameters) static result(*name) parameters;
FUNCTIONS(DECLARE)

/* The exit statuses that session.py explains. */
enum { NO_LIBRARY = 3, NO_MEMORY = 4 };

typedef struct {
  char *data;
  size_t size;
} Bytes;

/* Something that the host made and numbered. */
typedef struct {
  handle object;
  int (*release)(handle);
  size_t size; /* of staged bytes */
} Slot;

enum { MOST_DEVICES = 64, PATH_BYTES = 4096 };
static handle platforms[MOST_DEVICES], devices[MOST_DEVICES], device, context, queue;
static const char *cache_folder;
static Slot *slots;
static size_t slot_count;

/* The request in hand, and its reply. */
static word *words;
static size_t word_count;
static Bytes payload, reply;

static void *resized(void *old, size_t size) {
  void *block = realloc(old, size + 1); /* room for a text's terminator */
  if (!block) exit(NO_MEMORY);
  return block;
}

static void *answer(const void *data, size_t size) {
  reply.data = resized(reply.data, reply.size = size);
  return data ? memcpy(reply.data, data, size) : memset(reply.data, 0, size);
}

static int checked(int status, const char *function) {
  if (status) answer(function, strlen(function));
  return status;
}

#define CALL(function, ...) checked(function(__VA_ARGS__), #function)

static Slot *slot(word number) {
  if (number >= slot_count) {
    size_t count = 2 * number + 64;
    slots = resized(slots, count * sizeof *slots);
    memset(slots + slot_count, 0, (count - slot_count) * sizeof *slots);
    slot_count = count;
  }
  return slots + number;
}

/* Null where making it failed, which the host may not have heard yet. */
static handle object(word number) { return slot(number)->object; }

/* Whatever a request makes goes in the slot that its first word names. */
static void keep(handle made, int (*release)(handle), size_t size) {
  *slot(words[0]) = (Slot){made, release, size};
}

static int free_bytes(handle data) {
  free(data);
  return 0;
}

/* The cache. A file starts with a checksum, since a driver may crash on a damaged binary. */

static word checksum(Bytes bytes) { /* FNV-1a */
  word sum = 0xCBF29CE484222325u;
  for (size_t i = 0; i < bytes.size; i++) sum = (sum ^ (unsigned char)bytes.data[i]) * 0x100000001B3u;
  return sum;
}

static Bytes cache_read(const char *key) {
  char path[PATH_BYTES];
  Bytes found = {0};
  word sum;
  snprintf(path, sizeof path, "%s/%s", cache_folder, key);
  FILE *file = fopen(path, "rb");
  if (!file) return found;
  long length = fseek(file, 0, SEEK_END) ? 0 : ftell(file);
  rewind(file);
  if (length > (long)sizeof sum && fread(&sum, sizeof sum, 1, file)) {
    found.data = resized(NULL, found.size = (size_t)length - sizeof sum);
    if (!fread(found.data, found.size, 1, file) || checksum(found) != sum) {
      free(found.data);
      found = (Bytes){0};
    }
  }
  fclose(file);
  utime(path, NULL); /* the host removes what has lain unused */
  return found;
}

/* A full disk costs only time, so it is no failure. */
static void cache_write(const char *key, Bytes bytes) {
  char path[PATH_BYTES], draft[PATH_BYTES];
  word sum = checksum(bytes);
  snprintf(path, sizeof path, "%s/%s", cache_folder, key);
  snprintf(draft, sizeof draft, "%s/draft-%ld", cache_folder, (long)getpid());
  FILE *file = fopen(draft, "wb");
  if (!file) return;
  int whole = fwrite(&sum, sizeof sum, 1, file) && fwrite(bytes.data, bytes.size, 1, file);
  if (fclose(file) || !whole || rename(draft, path)) remove(draft);
}

/* The operations. Each comment gives words; bytes -> reply. */

/* -> the count of devices */
static int list_devices(void) {
  handle found[MOST_DEVICES];
  u32 platform_count = 0;
  word total = 0;
  if (clGetPlatformIDs(MOST_DEVICES, found, &platform_count)) platform_count = 0;
  for (u32 i = 0; i < platform_count && i < MOST_DEVICES; i++) {
    u32 count = 0;
    if (clGetDeviceIDs(found[i], 0xFFFFFFFF, (u32)(MOST_DEVICES - total), devices + total, &count)) continue;
    for (; count && total < MOST_DEVICES; count--) platforms[total++] = found[i];
  }
  answer(&total, sizeof total);
  return 0;
}

/* device, whether of its platform, parameter -> the value */
static int describe(void) {
  int (*clGetInfo)(handle, u32, size_t, void *, size_t *) = words[1] ? clGetPlatformInfo : clGetDeviceInfo;
  handle subject = (words[1] ? platforms : devices)[words[0]];
  size_t size = 0;
  int status = CALL(clGetInfo, subject, (u32)words[2], 0, NULL, &size);
  return status ? status : CALL(clGetInfo, subject, (u32)words[2], size, answer(NULL, size), NULL);
}

/* device */
static int open_device(void) {
  int status;
  device = devices[words[0]];
  context = clCreateContext(NULL, 1, &device, NULL, NULL, &status);
  if (status) return checked(status, "clCreateContext");
  queue = clCreateCommandQueue(context, device, QUEUE_PROFILING, &status);
  return checked(status, "clCreateCommandQueue");
}

static handle cached_program(const char *key, const char *options) {
  Bytes binary = cache_read(key);
  int status;
  if (!binary.data) return NULL;
  handle program = clCreateProgramWithBinary(context, 1, &device, &binary.size, &binary.data, NULL, &status);
  if (program && clBuildProgram(program, 1, &device, options, NULL, NULL)) {
    clReleaseProgram(program);
    program = NULL;
  }
  free(binary.data);
  return program;
}

static void cache_program(const char *key, handle program) {
  Bytes binary = {0};
  if (clGetProgramInfo(program, PROGRAM_BINARY_SIZES, sizeof binary.size, &binary.size, NULL)) return;
  binary.data = resized(NULL, binary.size);
  if (!clGetProgramInfo(program, PROGRAM_BINARIES, sizeof binary.data, &binary.data, NULL))
    cache_write(key, binary);
  free(binary.data);
}

/* slot; key, options and source, with a zero between them -> on failure, the log */
static int build(void) {
  const char *key = payload.data, *options = key + strlen(key) + 1, *source = options + strlen(options) + 1;
  int status = 0;
  handle program = cached_program(key, options);
  if (!program) {
    program = clCreateProgramWithSource(context, 1, &source, NULL, &status);
    if (status) return checked(status, "clCreateProgramWithSource");
    if ((status = clBuildProgram(program, 1, &device, options, NULL, NULL))) {
      size_t size = 0;
      clGetProgramBuildInfo(program, device, PROGRAM_BUILD_LOG, 0, NULL, &size);
      clGetProgramBuildInfo(program, device, PROGRAM_BUILD_LOG, size, answer(NULL, size), NULL);
    } else {
      cache_program(key, program);
    }
  }
  keep(program, clReleaseProgram, 0);
  return status;
}

/* slot, program; name -> largest work-group, bytes of local memory, count of arguments */
static int make_kernel(void) {
  int status;
  handle kernel = clCreateKernel(object(words[1]), payload.data, &status);
  if (status) return checked(status, "clCreateKernel");
  keep(kernel, clReleaseKernel, 0);
  word *facts = answer(NULL, 3 * sizeof *facts);
  status = CALL(clGetKernelWorkGroupInfo, kernel, device, KERNEL_WORK_GROUP_SIZE, sizeof(size_t), facts, 0);
  if (status) return status;
  status = CALL(clGetKernelWorkGroupInfo, kernel, device, KERNEL_LOCAL_MEM_SIZE, sizeof(word), facts + 1, 0);
  return status ? status : CALL(clGetKernelInfo, kernel, KERNEL_NUM_ARGS, sizeof(u32), facts + 2, 0);
}

/* slot, flags, size */
static int make_buffer(void) {
  int status;
  keep(clCreateBuffer(context, words[1], (size_t)words[2], NULL, &status), clReleaseMemObject, 0);
  return checked(status, "clCreateBuffer");
}

/* slot, buffer, offset, size */
static int make_sub_buffer(void) {
  int status;
  size_t region[2] = {(size_t)words[2], (size_t)words[3]};
  keep(clCreateSubBuffer(object(words[1]), 0, BUFFER_REGION, region, &status), clReleaseMemObject, 0);
  return checked(status, "clCreateSubBuffer");
}

/* slot, flags, channel order, channel type, image type, width, height, layers, row pitch, buffer or 0 */
static int make_image(void) {
  int status;
  u32 format[2] = {(u32)words[2], (u32)words[3]};
  ImageLayout layout = {.type = (u32)words[4], .width = (size_t)words[5], .height = (size_t)words[6],
                        .layers = (size_t)words[7], .row_pitch = (size_t)words[8],
                        .buffer = object(words[9])};
  keep(clCreateImage(context, words[1], format, &layout, NULL, &status), clReleaseMemObject, 0);
  return checked(status, "clCreateImage");
}

/* slot; the bytes to stage */
static int stage(void) {
  keep(payload.data, free_bytes, payload.size);
  payload.data = NULL;
  return 0;
}

/* staged bytes; key */
static int save(void) {
  Slot staged = *slot(words[0]);
  cache_write(payload.data, (Bytes){staged.object, staged.size});
  return 0;
}

/* slot; key -> one byte if the cache had them, and they are now staged */
static int recall(void) {
  Bytes found = cache_read(payload.data);
  keep(found.data, free_bytes, found.size);
  answer(NULL, found.data != NULL);
  return 0;
}

/* memory, staged bytes, then an image's width, height and layers */
static int write_memory(void) {
  Slot staged = *slot(words[1]);
  handle memory = object(words[0]);
  if (!memory) return checked(INVALID_VALUE, "a write");
  if (word_count == 2)
    return CALL(clEnqueueWriteBuffer, queue, memory, 1, 0, staged.size, staged.object, 0, 0, 0);
  size_t origin[3] = {0}, region[3] = {(size_t)words[2], (size_t)words[3], (size_t)words[4]};
  return CALL(clEnqueueWriteImage, queue, memory, 1, origin, region, 0, 0, staged.object, 0, 0, 0);
}

/* memory, size, then an image's width, height and layers -> the bytes */
static int read_memory(void) {
  handle memory = object(words[0]);
  void *data = answer(NULL, (size_t)words[1]);
  if (word_count == 2) return CALL(clEnqueueReadBuffer, queue, memory, 1, 0, reply.size, data, 0, 0, 0);
  size_t origin[3] = {0}, region[3] = {(size_t)words[2], (size_t)words[3], (size_t)words[4]};
  return CALL(clEnqueueReadImage, queue, memory, 1, origin, region, 0, 0, data, 0, 0, 0);
}

/* kernel, position, then a memory; or a value */
static int bind_argument(void) {
  handle kernel = object(words[0]);
  if (word_count == 2) return CALL(clSetKernelArg, kernel, (u32)words[1], payload.size, payload.data);
  handle memory = object(words[2]);
  return CALL(clSetKernelArg, kernel, (u32)words[1], sizeof memory, &memory);
}

/* for each launch: kernel, three global and three local sizes -> each one's start and end in nanoseconds */
static int launch(void) {
  size_t count = word_count / 7, started = 0;
  handle *events = resized(NULL, count * sizeof *events);
  word *times = answer(NULL, 2 * count * sizeof *times);
  int status = 0;
  while (started < count && !status) {
    const word *one = words + 7 * started;
    size_t sizes[6];
    for (int i = 0; i < 6; i++) sizes[i] = (size_t)one[1 + i];
    handle kernel = object(one[0]), *event = events + started;
    status = CALL(clEnqueueNDRangeKernel, queue, kernel, 3, NULL, sizes, sizes + 3, 0, 0, event);
    started += !status;
  }
  int finished = clFinish(queue);
  if (!status) status = checked(finished, "clFinish");
  for (size_t i = 0; i < 2 * started && !status; i++) {
    u32 moment = i % 2 ? PROFILING_END : PROFILING_START;
    status = CALL(clGetEventProfilingInfo, events[i / 2], moment, sizeof *times, times + i, NULL);
  }
  while (started) clReleaseEvent(events[--started]);
  free(events);
  return status;
}

/* slot */
static int release(void) {
  Slot *gone = slot(words[0]);
  if (gone->object) gone->release(gone->object);
  gone->object = NULL;
  return 0;
}

/* In the order of session.py's `Operation`. */
static int (*const OPERATIONS[])(void) = {
    list_devices, describe, open_device, build, make_kernel, make_buffer, make_sub_buffer, make_image,
    stage, save, recall, write_memory, read_memory, bind_argument, launch, release};

static int load_library(const char *path) {
  void *library = dlopen(path, RTLD_NOW);
  int whole = library != NULL;
#define LOAD(result, name, parameters) whole = whole && (*(void **)&name = dlsym(library, #name));
  FUNCTIONS(LOAD)
  if (!whole) fprintf(stderr, "%s\n", dlerror());
  return whole;
}

/* The alarm ends this process even if a kernel hangs after the host has gone. 0 clears it. */
static void allow(word milliseconds) {
  struct itimerval timer = {.it_value = {.tv_sec = (time_t)(milliseconds / 1000),
                                         .tv_usec = (suseconds_t)(milliseconds % 1000 * 1000)}};
  signal(SIGALRM, SIG_DFL);
  setitimer(ITIMER_REAL, &timer, NULL);
}

static int receive(void *data, size_t size) { return fread(data, 1, size, stdin) == size; }

int main(int argc, char **argv) {
  FILE *replies = fdopen(dup(STDOUT_FILENO), "wb");
  dup2(STDERR_FILENO, STDOUT_FILENO); /* what a driver prints must not pass for a reply */
  int loaded = 0;
  for (int i = 2; i < argc && !loaded; i++) loaded = load_library(argv[i]);
  if (!loaded) return NO_LIBRARY;
  cache_folder = argv[1];

  word head[4];
  while (receive(head, sizeof head) && head[0] < sizeof OPERATIONS / sizeof *OPERATIONS) {
    words = resized(words, (word_count = (size_t)head[2]) * sizeof *words);
    payload.data = resized(payload.data, payload.size = (size_t)head[3]);
    if (!receive(words, word_count * sizeof *words) || !receive(payload.data, payload.size)) break;
    payload.data[payload.size] = 0;
    answer(NULL, 0);
    allow(head[1]);
    int64_t status = OPERATIONS[head[0]]();
    allow(0);
    word size = reply.size;
    fwrite(&status, sizeof status, 1, replies);
    fwrite(&size, sizeof size, 1, replies);
    fwrite(reply.data, 1, reply.size, replies);
    if (fflush(replies)) break;
  }
  _exit(0); /* some drivers hang in their exit handlers */
}
