#pragma once

// Notes in the journal that this process makes communicators on the visible GPUs.
void script_note_trial(void);

// Whether the script has this behaviour strike these GPUs at this place: init, exchange or allreduce.
int script_strikes(const char *place, const char *behaviour);

// Acts out `segfault`, `hang` and `spin`. Returns true, after a warning in NCCL's log, for `error`.
int script_fails(const char *place);

// Logs the lines of the file `info`, if the environment asks for the INFO lines of the subsystem NVLS.
void script_log_info(void);
