/* Checks test vectors against a snapshot. In the exported directory:
 *   cc -I. c/check_vectors.c -L. -lbidshade -lm -Wl,-rpath,'$ORIGIN' -o check_vectors
 *   ./check_vectors model.snapshot test-vectors.jsonl
 * It parses only the JSON that `bidshade export` writes: objects, strings, numbers and null.
 */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bidshade.h"

#define MAX_NUMBER_BYTES 352

/* Each list is in the order of its enum in bidshade.h. */
static const char *const GOAL_NAMES[] = {"", "surplus", "keep_wins", "keep_value", "roas", "value", NULL};
static const char *const AUCTION_NAMES[] = {"first-price", "second-price", "fixed-price", NULL};
static const char *const LIMIT_NAMES[] = {"", "floor", "value", "min_bid", "max_bid", "max_shade", "pace", NULL};

typedef struct {
    bidshade_request request;
    bidshade_feature features[BIDSHADE_MAX_FEATURES];
    char number_texts[BIDSHADE_MAX_FEATURES][MAX_NUMBER_BYTES];
    double price, win_probability;
    int binding_limit;
} test_vector;

static long line_number;

static void require(int condition, const char *message) {
    if (!condition) {
        fprintf(stderr, "line %ld: %s\n", line_number, message);
        exit(1);
    }
}

static void check_equal(const char *name, double actual, double expected) {
    if (actual != expected) {
        fprintf(stderr, "line %ld: %s is %.17g, expected %.17g\n", line_number, name, actual, expected);
        exit(1);
    }
}

static int is_equal(bidshade_string string, const char *text) {
    return string.length == strlen(text) && memcmp(string.data, text, string.length) == 0;
}

static int find_name(const char *const *names, bidshade_string name) {
    int index = 0;
    while (names[index] && !is_equal(name, names[index])) index++;
    require(names[index] != NULL, "unknown goal, auction or binding_limit");
    return index;
}

static char skip_separators(char **cursor) {
    *cursor += strspn(*cursor, " ,:");
    require(**cursor, "unexpected end of line");
    return **cursor;
}

static int skip_null(char **cursor) {
    if (skip_separators(cursor) != 'n') return 0;
    *cursor += strspn(*cursor, "nul");
    return 1;
}

/* Unescapes in place. null gives an empty string. */
static bidshade_string parse_string(char **cursor) {
    static const char escapes[] = "\"\\/bfnrt", replacements[] = "\"\\/\b\f\n\r\t";
    if (skip_null(cursor)) return (bidshade_string){"", 0};
    require(**cursor == '"', "expected a string");
    char *start = *cursor + 1, *input = start, *output = start;
    for (; *input != '"'; input++) {
        unsigned code;
        require(*input, "unterminated string");
        if (*input != '\\') {
            *output++ = *input;
        } else if (*++input && strchr(escapes, *input)) {
            *output++ = replacements[strchr(escapes, *input) - escapes];
        } else { /* only control characters are written as \uXXXX */
            require(strlen(input) > 4 && sscanf(input, "u%4x", &code) == 1 && code < 128, "unsupported escape");
            *output++ = (char)code;
            input += 4;
        }
    }
    *cursor = input + 1;
    return (bidshade_string){start, (size_t)(output - start)};
}

/* null gives 0. */
static double parse_number(char **cursor) {
    if (skip_null(cursor)) return 0;
    char *start = *cursor;
    double number = strtod(start, cursor);
    require(*cursor != start, "expected a number");
    return number;
}

/* Writes a number to `buffer` without an exponent. The file already has the shortest digits of a fraction. */
static bidshade_string parse_feature_value(char **cursor, char *buffer) {
    if (strchr("\"n", skip_separators(cursor))) return parse_string(cursor);
    char *start = *cursor;
    double number = parse_number(cursor);
    char *exponent = memchr(start, 'e', (size_t)(*cursor - start));
    if (number == floor(number)) {
        return (bidshade_string){buffer, (size_t)snprintf(buffer, MAX_NUMBER_BYTES, "%.0f", number + 0.0)};
    }
    if (!exponent) return (bidshade_string){start, (size_t)(*cursor - start)};
    long zero_count = -strtol(exponent + 1, NULL, 10) - 1;
    require(zero_count >= 0 && zero_count + (exponent - start) + 4 < MAX_NUMBER_BYTES, "unsupported number");
    char *output = stpcpy(buffer, number < 0 ? "-0." : "0.");
    while (zero_count--) *output++ = '0';
    for (; start < exponent; start++) {
        if (*start != '-' && *start != '.') *output++ = *start;
    }
    return (bidshade_string){buffer, (size_t)(output - buffer)};
}

static void parse_features(char **cursor, test_vector *vector) {
    require(skip_separators(cursor) == '{', "features must be an object");
    for (++*cursor; skip_separators(cursor) != '}';) {
        size_t index = vector->request.feature_count++;
        require(index < BIDSHADE_MAX_FEATURES, "too many features");
        vector->features[index].name = parse_string(cursor);
        vector->features[index].value = parse_feature_value(cursor, vector->number_texts[index]);
    }
    ++*cursor;
}

static void parse_vector(char *cursor, test_vector *vector) {
    bidshade_request *request = &vector->request;
    bidshade_init_request(request);
    request->features = vector->features;
    vector->price = vector->win_probability = NAN;
    vector->binding_limit = BIDSHADE_LIMIT_NONE;
    for (cursor++; skip_separators(&cursor) != '}';) {
        bidshade_string key = parse_string(&cursor);
        if (is_equal(key, "value")) request->value = parse_number(&cursor);
        else if (is_equal(key, "floor")) request->floor = parse_number(&cursor);
        else if (is_equal(key, "current_bid")) request->current_bid = parse_number(&cursor);
        else if (is_equal(key, "timestamp")) request->timestamp = parse_number(&cursor);
        else if (is_equal(key, "pace")) request->pace = parse_number(&cursor);
        else if (is_equal(key, "min_bid")) request->min_bid = parse_number(&cursor);
        else if (is_equal(key, "max_bid")) request->max_bid = parse_number(&cursor);
        else if (is_equal(key, "max_shade")) request->max_shade = parse_number(&cursor);
        else if (is_equal(key, "win_rate")) request->win_rate = parse_number(&cursor);
        else if (is_equal(key, "goal_target")) request->goal_target = parse_number(&cursor);
        else if (is_equal(key, "seed")) request->seed = (uint64_t)parse_number(&cursor); /* at most 2^52 */
        else if (is_equal(key, "goal")) request->goal = find_name(GOAL_NAMES, parse_string(&cursor));
        else if (is_equal(key, "auction")) request->auction = find_name(AUCTION_NAMES, parse_string(&cursor));
        else if (is_equal(key, "placement")) request->placement = parse_string(&cursor);
        else if (is_equal(key, "campaign")) request->campaign = parse_string(&cursor);
        else if (is_equal(key, "features")) parse_features(&cursor, vector);
        else if (is_equal(key, "price")) vector->price = parse_number(&cursor);
        else if (is_equal(key, "win_probability")) vector->win_probability = parse_number(&cursor);
        else if (is_equal(key, "binding_limit")) vector->binding_limit = find_name(LIMIT_NAMES, parse_string(&cursor));
        else require(0, "unknown field");
    }
}

static void check_vector(const bidshade_model *model, bidshade_workspace *workspace, const test_vector *vector) {
    bidshade_result result;
    int status = bidshade_bid(model, workspace, &vector->request, &result);
    require(status == BIDSHADE_OK, bidshade_get_status_message(status));
    check_equal("price", result.price, vector->price);
    check_equal("binding_limit", result.binding_limit, vector->binding_limit);
    if (!isnan(vector->win_probability)) {
        double probability;
        status = bidshade_predict_win_probability(model, workspace, &vector->request, result.price, &probability);
        require(status == BIDSHADE_OK, bidshade_get_status_message(status));
        check_equal("win_probability", probability, vector->win_probability);
    }
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: check_vectors SNAPSHOT VECTORS\n");
        return 2;
    }
    bidshade_model model;
    int status = bidshade_open(&model, argv[1]);
    if (status != BIDSHADE_OK) {
        fprintf(stderr, "%s: %s\n", argv[1], bidshade_get_status_message(status));
        return 1;
    }
    FILE *file = fopen(argv[2], "r");
    if (!file) {
        perror(argv[2]);
        return 1;
    }
    bidshade_workspace workspace;
    bidshade_init_workspace(&workspace, 1);
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        test_vector vector;
        line_number++;
        parse_vector(line, &vector);
        check_vector(&model, &workspace, &vector);
    }
    require(line_number > 0 && !ferror(file), "the file is empty or unreadable");
    printf("%ld vectors match\n", line_number);
    free(line);
    fclose(file);
    bidshade_close(&model);
    return 0;
}
