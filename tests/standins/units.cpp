// Runs a kernel's cubes one after another, with a fibre for each unit.
#undef _FORTIFY_SOURCE  // which forbids jumps between stacks
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "units.h"

Axes now_unit, now_cube, now_count;
unsigned plane_width;

namespace {
constexpr unsigned MOST_UNITS = 1024, STACK_BYTES = 1 << 20;

struct Meeting { unsigned living, arrived, round; };
struct Fibre { jmp_buf place; bool exists, is_done; } fibres[MOST_UNITS];

Meeting cube, planes[MOST_UNITS];
Slot slots[2][MOST_UNITS];  // a lane may arrive again before the others have read
jmp_buf scheduler;
bool has_moved;
void (*kernel)(const void*);
const void* arguments;

void pause() { if (!_setjmp(fibres[now_unit.x].place)) _longjmp(scheduler, 1); }

void open_if_full(Meeting& meeting) {
  has_moved = true;
  if (meeting.arrived == meeting.living) meeting.arrived = 0, meeting.round++;
}

void meet(Meeting& meeting) {
  const unsigned round = meeting.round;
  meeting.arrived++;
  open_if_full(meeting);
  while (meeting.round == round) pause();
}

void work() {
  for (;;) {
    kernel(arguments);
    Meeting& plane = planes[now_unit.x / plane_width];
    fibres[now_unit.x].is_done = true;
    cube.living--, plane.living--;
    open_if_full(cube), open_if_full(plane);
    pause();
  }
}

void resume(Fibre& fibre) {
  if (_setjmp(scheduler)) return;
  if (fibre.exists) _longjmp(fibre.place, 1);
  static ucontext_t start;
  fibre.exists = true;
  getcontext(&start);
  start.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&start, work, 0);
  setcontext(&start);
}

bool run_cube(unsigned units) {
  cube = {units};
  for (unsigned first = 0; first < units; first += plane_width) {
    planes[first / plane_width] = {units - first < plane_width ? units - first : plane_width};
    for (unsigned n = first; n < first + plane_width; n++)
      fibres[n].is_done = slots[0][n].is_filled = slots[1][n].is_filled = false;
  }
  while (cube.living) {
    has_moved = false;
    for (now_unit.x = 0; now_unit.x < units; now_unit.x++)
      if (!fibres[now_unit.x].is_done) resume(fibres[now_unit.x]);
    if (!has_moved) return memset(fibres, 0, sizeof fibres), false;
  }
  return true;
}
}  // namespace

void meet_cube() { meet(cube); }

const Slot* meet_plane(const void* value, unsigned size) {
  Meeting& plane = planes[now_unit.x / plane_width];
  Slot* own = &slots[plane.round % 2][now_unit.x];
  memcpy(own->bytes, value, size);
  own->is_filled = true;
  meet(plane);
  return own - own_lane();
}

// False if units wait for each other for ever.
extern "C" bool run(void (*entry)(const void*), const void* packed, unsigned units, unsigned width,
                    unsigned x, unsigned y, unsigned z) {
  kernel = entry, arguments = packed, plane_width = width, now_count = {x, y, z};
  for (now_cube.z = 0; now_cube.z < z; now_cube.z++)
    for (now_cube.y = 0; now_cube.y < y; now_cube.y++)
      for (now_cube.x = 0; now_cube.x < x; now_cube.x++)
        if (!run_cube(units)) return false;
  return true;
}
