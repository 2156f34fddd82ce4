/* An example bidder. In the exported directory:
 *   cc -I. c/example.c -L. -lbidshade -Wl,-rpath,'$ORIGIN' -o example && ./example .
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

#include "bidshade.h"

static bidshade_string make_string(const char *text) { return (bidshade_string){text, strlen(text)}; }

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: example SNAPSHOT_OR_DIRECTORY\n");
        return 2;
    }
    bidshade_model model; /* shared by all threads */
    int status = bidshade_open(&model, argv[1]);
    if (status != BIDSHADE_OK) {
        fprintf(stderr, "%s: %s\n", argv[1], bidshade_get_status_message(status));
        return 1;
    }
    bidshade_workspace workspace; /* one for each thread, with its own seed */
    uint64_t seed;
    bidshade_init_workspace(&workspace, getentropy(&seed, sizeof seed) == 0 ? seed : (uint64_t)time(NULL));

    bidshade_feature features[] = {
        {make_string("exchange"), make_string("adx1")},
        {make_string("viewability"), make_string("0.25")},
    };
    bidshade_request request;
    bidshade_init_request(&request);
    request.value = 2.40;
    request.floor = 0.30;
    request.placement = make_string("top");
    request.features = features;
    request.feature_count = sizeof features / sizeof *features;
    request.timestamp = (double)time(NULL);
    request.max_bid = 2.0;

    bidshade_result result;
    status = bidshade_bid(&model, &workspace, &request, &result);
    if (status != BIDSHADE_OK) {
        fprintf(stderr, "%s\n", bidshade_get_status_message(status));
    } else if (result.price == 0) {
        puts("no bid");
    } else {
        printf("bid %g CPM, model version %" PRIu64 "\n", result.price, result.model_version);
    }
    bidshade_close(&model);
    return status != BIDSHADE_OK;
}
