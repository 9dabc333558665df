// Turns pthread_exit on this thread into a sleep that never ends. Needs no GIL.
#ifndef UNHANG_PY_PARKING_H
#define UNHANG_PY_PARKING_H

typedef struct Parking Parking;

// NULL if there is no memory for it.
Parking* unhang_py_arm_parking(void);
// On the same thread. NULL does nothing.
void unhang_py_disarm_parking(Parking* parking);

#endif  // UNHANG_PY_PARKING_H
