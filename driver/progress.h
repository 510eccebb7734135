// The progress of a long compilation: one line on standard error, if that is a terminal.
#pragma once

// Sets the activity that the line shows. `activity` must stay valid until the next call of either function.
void progress_show(const char *activity);
// Erases the line. Call it before any other output.
void progress_clear(void);
