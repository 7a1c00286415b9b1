/* Prints the probability of speech in each window of audio.pcm: mono, 16 bits, 16 kHz. */
#include <stdio.h>

#include "silero.h"

enum { WINDOW = 512, BATCH = 16 };

static silero_state stream;
static int16_t samples[BATCH * WINDOW];
static float audio[BATCH * WINDOW], speech[BATCH];

int main(void)
{
    FILE *file = fopen("audio.pcm", "rb");
    int windows;
    if (!file) {
        perror("audio.pcm");
        return 1;
    }
    silero_init(&stream);
    while ((windows = (int)fread(samples, WINDOW * sizeof *samples, BATCH, file)) > 0) {
        for (int i = 0; i < windows * WINDOW; i++) audio[i] = samples[i] / 32768.0f;
        silero_run(&stream, windows, audio, speech);
        for (int i = 0; i < windows; i++) printf("%.9f\n", speech[i]);
    }
    return fclose(file);
}
