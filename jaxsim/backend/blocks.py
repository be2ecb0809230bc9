"""The C++ around the code of a block of threads: its barriers and totals, on a card or the host.

On the host each thread is a fiber, which runs alone until its next barrier. So it is as far ahead
of the next as any card could have it. Their order is reversed at each barrier, and between one
replicate and the next, so that a missing barrier changes the results.
"""

# It comes before any header. A fortified `longjmp` refuses to go to another stack.
HEADERS = """\
#ifndef __CUDACC__
#undef _FORTIFY_SOURCE
#ifdef __APPLE__
#define _XOPEN_SOURCE 600
#endif
#include <setjmp.h>
#include <ucontext.h>
#include <memory>
#endif
"""

# `swapcontext` alone would do, but it calls the operating system at each switch.
FUNCTIONS = """\
#ifdef __CUDACC__
#define ON_CHIP __shared__
#define barrier __syncthreads
#else
#define ON_CHIP static thread_local
namespace {
struct Fibers {
  void (*run)(void*, int);
  void* code;
  jmp_buf scheduler, paused[MEMBERS];
  bool started[MEMBERS], ended[MEMBERS];
  int current;
  char stacks[MEMBERS][1 << 19];
};
thread_local Fibers* fibers;

__attribute__((noinline)) void barrier() {
  if (!_setjmp(fibers->paused[fibers->current])) _longjmp(fibers->scheduler, 1);
}

void fiber() {
  fibers->run(fibers->code, fibers->current);
  fibers->ended[fibers->current] = true;
  _longjmp(fibers->scheduler, 1);
}

__attribute__((noinline)) void run_to_barrier(int member) {
  fibers->current = member;
  if (_setjmp(fibers->scheduler)) return;
  if (fibers->started[member]) _longjmp(fibers->paused[member], 1);
  fibers->started[member] = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers->stacks[member];
  context.uc_stack.ss_size = sizeof fibers->stacks[member];
  context.uc_link = nullptr;
  makecontext(&context, fiber, 0);
  setcontext(&context);
}

template <class Code> void run_block(bool backward, Code code) {
  std::unique_ptr<Fibers> own(fibers = new Fibers);
  own->run = [](void* code, int member) { (*(Code*)code)(member); };
  own->code = &code;
  for (int i = 0; i < MEMBERS; i++) own->started[i] = own->ended[i] = false;
  for (int left = MEMBERS; left; backward = !backward)
    for (int i = 0; i < MEMBERS; i++) {
      const int member = backward ? MEMBERS - 1 - i : i;
      if (own->ended[member]) continue;
      run_to_barrier(member);
      left -= own->ended[member];
    }
}
}
#endif

// A few threads each total a column of the values, and then every thread totals those.
template <class T, class Add> DEVICE inline T combined(T own, int member, void* room, Add add) {
  const int columns = 8;
  T* values = (T*)room;
  values[member] = own;
  barrier();
  if (member < columns) {
#pragma unroll 1
    for (int i = member + columns; i < MEMBERS; i += columns) own = add(own, values[i]);
    values[member] = own;
  }
  barrier();
  own = values[0];
#pragma unroll 1
  for (int i = 1; i < columns; i++) own = add(own, values[i]);
  barrier();
  return own;
}
"""

# Registers are limited so that four blocks fit on a processor, where three work while one waits.
SOURCE = """\
// Written by jaxsim, for a block of {block} threads to each replicate. Compile it with
// --fmad=false, or with -ffp-contract=off for the host.
#define MEMBERS {block}
{prelude}{tables}
#ifdef __CUDACC__
extern "C" __global__ __launch_bounds__({block}, 4) void {name}(
#else
static void {name}_member(long long replicate, int member,
#endif
    {parameters}) {{
#ifdef __CUDACC__
  const long long replicate = blockIdx.x;
  const int member = threadIdx.x;
#endif
  if (replicate >= *count) return;
  ON_CHIP unsigned long long partial_totals[MEMBERS];
{body}
}}
#ifndef __CUDACC__
template <class... Pointers> static void {name}(long long replicate, Pointers... buffers) {{
  run_block(replicate % 2, [&](int member) {{ {name}_member(replicate, member, buffers...); }});
}}
#endif
"""
