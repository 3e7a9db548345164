// The file `fault` has a line `PLACE BEHAVIOUR LEAST-GPUS [UUID...]`, and a line with NCCL's warning.

#include "script.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char warning[1024];

static FILE *open_file(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("SCRIPTED_NCCL_DIR"), name);
    return fopen(path, mode);
}

void script_note_trial(void) {
    FILE *journal = open_file("trials", "a");
    fprintf(journal, "%d %s\n", getpid(), getenv("CUDA_VISIBLE_DEVICES"));
    fclose(journal);
}

int script_strikes(const char *place, const char *behaviour) {
    char line[1024];
    FILE *file = open_file("fault", "r");
    if (!file) return 0;
    int is_whole = fgets(line, sizeof line, file) && fgets(warning, sizeof warning, file);
    fclose(file);
    if (!is_whole || strcmp(strtok(line, " "), place) || strcmp(strtok(NULL, " "), behaviour)) return 0;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    int count = 1;
    for (const char *each = visible; *each; each++) count += *each == ',';
    if (count < atoi(strtok(NULL, " \n"))) return 0;
    for (const char *uuid; (uuid = strtok(NULL, " \n"));)
        if (!strstr(visible, uuid)) return 0;
    return 1;
}

void script_log_info(void) {
    FILE *lines = open_file("info", "r");
    if (!lines) return;
    const char *level = getenv("NCCL_DEBUG") ?: "", *subsystems = getenv("NCCL_DEBUG_SUBSYS") ?: "";
    FILE *log = fopen(getenv("NCCL_DEBUG_FILE"), "a");
    for (char line[1024]; !strcmp(level, "INFO") && strstr(subsystems, "NVLS") && fgets(line, sizeof line, lines);)
        fprintf(log, "node:%d:%d [0] NCCL INFO %s", getpid(), getpid(), line);
    fclose(log);
    fclose(lines);
}

int script_fails(const char *place) {
    if (script_strikes(place, "segfault")) raise(SIGSEGV);
    while (script_strikes(place, "hang")) usleep(20000);
    while (script_strikes(place, "spin")) continue;
    if (!script_strikes(place, "error")) return 0;
    const char *origin = strstr(warning, "NCCL WARN") ? "" : "init.cc:1 NCCL WARN ";
    FILE *log = fopen(getenv("NCCL_DEBUG_FILE"), "w");
    fprintf(log, "\nnode:%d:%d [0] %s%s", getpid(), getpid(), origin, warning);
    fclose(log);
    return 1;
}
