// What the stand-in headers need of units.cpp.
struct Axes { unsigned x, y, z; };
struct Slot { alignas(16) unsigned char bytes[96]; bool is_filled; };

extern "C" {
extern Axes now_unit, now_cube, now_count;
extern unsigned plane_width;
void meet_cube();
const Slot* meet_plane(const void* value, unsigned size);  // gives each lane's value
}

template <class To, class From> static To same_bits(From from) { return __builtin_bit_cast(To, from); }
template <class T> static const T& of_lane(const Slot* slots, unsigned lane) { return *(const T*)slots[lane].bytes; }
template <class T> static const Slot* share(T value) { return meet_plane(&value, sizeof value); }
static inline unsigned own_lane() { return now_unit.x % plane_width; }

static inline unsigned long votes(bool vote) {
  const Slot* slots = share(vote);
  unsigned long bits = 0;
  for (unsigned lane = 0; lane < plane_width; lane++)
    bits |= (unsigned long)(slots[lane].is_filled && of_lane<bool>(slots, lane)) << lane;
  return bits;
}

template <class T> static T reversed(T word) {
  T result = 0;
  for (unsigned bit = 0; bit < 8 * sizeof word; bit++) result = result << 1 | (word >> bit & 1);
  return result;
}

// Units take turns only where they meet, so a plain update is atomic.
template <class T> static T replace(T* place, T value) { T old = *place; *place = value; return old; }
