// The Go half of embedded.py, which builds it. The arguments are the data directory and the size of the price grid.
package main

/*
#cgo CFLAGS: -I${SRCDIR}/../10
#cgo LDFLAGS: -L${SRCDIR} -l_lightgbm -L${SRCDIR}/../10 -lbidshade
#include <stdlib.h>
#include "bidshade.h"

// From LightGBM's c_api.h, which its wheel does not include.
int LGBM_BoosterCreateFromModelfile(const char *path, int *iteration_count, void **booster);
int LGBM_BoosterPredictForMat(void *booster, const void *data, int data_type, int32_t row_count, int32_t column_count,
                              int is_row_major, int predict_type, int start_iteration, int iteration_count,
                              const char *parameters, int64_t *result_count, double *results);
int LGBM_BoosterPredictForMatSingleRowFastInit(void *booster, int predict_type, int start_iteration,
                                               int iteration_count, int data_type, int32_t column_count,
                                               const char *parameters, void **config);
int LGBM_BoosterPredictForMatSingleRowFast(void *config, const void *data, int64_t *result_count, double *result);

// One cgo call for the whole grid, so that LightGBM pays for as many as bidshade does.
static int predict_rows(void *config, const float *rows, int row_count, int column_count, double *results) {
    int64_t result_count;
    int status = 0;
    for (int row = 0; row < row_count; row++) {
        status |= LGBM_BoosterPredictForMatSingleRowFast(config, rows + row * column_count, &result_count, results + row);
    }
    return status;
}
*/
import "C"

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"runtime"
	"sort"
	"strconv"
	"strings"
	"sync"
	"time"
	"unsafe"

	"bidshade"
)

const (
	roundCount = 9
	batchSize  = 100
	// C_API_DTYPE_FLOAT32 and C_API_PREDICT_RAW_SCORE.
	float32Type, rawScore = 0, 1
)

// benchmark is an operation that is measured in rounds, interleaved with the others so that all see the same load.
type benchmark struct {
	Mean        float64   // nanoseconds for one bid, in the median round
	Percentiles []float64 // p50, p99 and p99.9 of all individually timed calls
	Allocations float64   // for one bid

	run                    func(index int)
	callCount, bidsPerCall int
	means, durations       []float64
}

func (b *benchmark) measureRound() {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	start := time.Now()
	for index := 0; index < b.callCount; index++ {
		b.run(index)
	}
	bidCount := float64(b.callCount * b.bidsPerCall)
	elapsed := time.Since(start)
	runtime.ReadMemStats(&after)
	b.means = append(b.means, float64(elapsed)/bidCount)
	b.Allocations += float64(after.Mallocs-before.Mallocs) / bidCount / roundCount
	for index := 0; index < b.callCount && b.bidsPerCall == 1; index++ {
		callStart := time.Since(start)
		b.run(index)
		b.durations = append(b.durations, float64(time.Since(start)-callStart))
	}
}

func (b *benchmark) summarizeRounds() {
	sort.Float64s(b.means)
	sort.Float64s(b.durations)
	b.Mean = b.means[len(b.means)/2]
	for _, quantile := range []float64{0.5, 0.99, 0.999} {
		if len(b.durations) > 0 {
			b.Percentiles = append(b.Percentiles, b.durations[int(quantile*float64(len(b.durations)))])
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func checkStatus(status C.int) {
	if status != 0 {
		log.Fatalf("a native call returned status %d", status)
	}
}

// readRequests parses requests.tsv. With asText, numeric features stay strings.
func readRequests(directory string, asText bool) (requests []bidshade.Request) {
	headings, rows := readTable(directory)
	for _, cells := range rows {
		request := bidshade.Request{
			Value: parseNumber(cells[0]), Floor: parseNumber(cells[1]),
			Timestamp: time.Unix(int64(parseNumber(cells[2])), 0), Placement: cells[3],
			Features: make([]bidshade.Feature, 0, len(cells)-4),
		}
		for index := 4; index < len(cells); index++ {
			feature := bidshade.Text(strings.TrimPrefix(headings[index], "#"), cells[index])
			if headings[index][0] == '#' && !asText {
				feature = bidshade.Number(headings[index][1:], parseNumber(cells[index]))
			}
			request.Features = append(request.Features, feature)
		}
		requests = append(requests, request)
	}
	return requests
}

func parseNumber(text string) float64 { return must(strconv.ParseFloat(text, 64)) }

func readTable(directory string) (headings []string, rows [][]string) {
	for _, line := range strings.Split(strings.TrimSpace(string(must(os.ReadFile(directory+"/requests.tsv")))), "\n") {
		rows = append(rows, strings.Split(line, "\t"))
	}
	return rows[0], rows[1:]
}

func readArray[T any](path string) []T {
	content := must(os.ReadFile(path))
	return unsafe.Slice((*T)(unsafe.Pointer(&content[0])), len(content)/int(unsafe.Sizeof(*new(T))))
}

func allocateArray[T any](length int) []T {
	return unsafe.Slice((*T)(C.calloc(C.size_t(length), C.size_t(unsafe.Sizeof(*new(T))))), length)
}

func createBidBenchmark(directory string, asText bool) *benchmark {
	scorer, requests := must(bidshade.Open(directory)), readRequests(directory, asText)
	return &benchmark{run: func(index int) { must(scorer.Bid(&requests[index])) }, callCount: len(requests), bidsPerCall: 1}
}

func addBatchAndThreadBenchmarks(benchmarks map[string]*benchmark, directory string) {
	scorer, requests := must(bidshade.Open(directory)), readRequests(directory, false)
	results := make([]bidshade.Result, batchSize)
	benchmarks[fmt.Sprintf("Go, 10 features, batches of %d", batchSize)] = &benchmark{
		run:       func(index int) { must(0, scorer.BidBatch(requests[index*batchSize:][:batchSize], results)) },
		callCount: len(requests) / batchSize, bidsPerCall: batchSize,
	}
	for _, threadCount := range []int{1, 2} {
		threadCount, bidCount := threadCount, 5*len(requests)
		run := func(int) {
			var threads sync.WaitGroup
			threads.Add(threadCount)
			for thread := 0; thread < threadCount; thread++ {
				go func(offset int) {
					defer threads.Done()
					for index := 0; index < bidCount; index++ {
						must(scorer.Bid(&requests[(offset+index)%len(requests)]))
					}
				}(thread * len(requests) / threadCount)
			}
			threads.Wait()
		}
		benchmarks[fmt.Sprint("Threads, Go, ", threadCount)] = &benchmark{run: run, callCount: 1, bidsPerCall: threadCount * bidCount}
	}
}

// addNativeBenchmarks measures the library without the binding, on requests that are already in C memory.
func addNativeBenchmarks(benchmarks map[string]*benchmark, directory string) {
	model, workspace := new(C.bidshade_model), &allocateArray[C.bidshade_workspace](1)[0]
	checkStatus(C.bidshade_open(model, C.CString(directory)))
	C.bidshade_init_workspace(workspace, 1)
	copies := map[string]C.bidshade_string{}
	copyString := func(text string) C.bidshade_string {
		if _, isCopied := copies[text]; !isCopied {
			copies[text] = C.bidshade_string{data: C.CString(text), length: C.size_t(len(text))}
		}
		return copies[text]
	}
	headings, rows := readTable(directory)
	requests, results := allocateArray[C.bidshade_request](len(rows)), allocateArray[C.bidshade_result](len(rows))
	for index, cells := range rows {
		request, features := &requests[index], allocateArray[C.bidshade_feature](len(cells)-4)
		C.bidshade_init_request(request)
		request.value, request.floor = C.double(parseNumber(cells[0])), C.double(parseNumber(cells[1]))
		request.timestamp, request.placement = C.double(parseNumber(cells[2])), copyString(cells[3])
		request.features, request.feature_count = &features[0], C.size_t(len(features))
		for column := range features {
			features[column].name = copyString(strings.TrimPrefix(headings[column+4], "#"))
			features[column].value = copyString(cells[column+4])
		}
	}
	benchmarks["Part, library"] = &benchmark{callCount: 1, bidsPerCall: len(rows), run: func(int) {
		checkStatus(C.bidshade_bid_batch(model, workspace, &requests[0], C.size_t(len(rows)), &results[0]))
	}}
	benchmarks["Part, cgo call"] = &benchmark{callCount: len(rows), bidsPerCall: 1, run: func(int) {
		C.bidshade_get_model_version(model)
	}}
}

func addLightGBMBenchmarks(benchmarks map[string]*benchmark, directory string, gridSize int) {
	rows, expected := readArray[C.float](directory+"/grid.float32"), readArray[C.double](directory+"/scores.float64")
	columnCount, parameters := len(rows)/len(expected), C.CString("num_threads=1")
	var booster, config unsafe.Pointer
	checkStatus(C.LGBM_BoosterCreateFromModelfile(C.CString(directory+"/lightgbm.txt"), new(C.int), &booster))
	checkStatus(C.LGBM_BoosterPredictForMatSingleRowFastInit(booster, rawScore, 0, -1, float32Type, C.int32_t(columnCount), parameters, &config))
	scores, scoreCount := make([]C.double, gridSize), new(C.int64_t)
	for name, predict := range map[string]func(grid *C.float) C.int{
		"LightGBM, single-row fast": func(grid *C.float) C.int {
			return C.predict_rows(config, grid, C.int(gridSize), C.int(columnCount), &scores[0])
		},
		"LightGBM, matrix": func(grid *C.float) C.int {
			return C.LGBM_BoosterPredictForMat(booster, unsafe.Pointer(grid), float32Type, C.int32_t(gridSize),
				C.int32_t(columnCount), 1, rawScore, 0, -1, parameters, scoreCount, &scores[0])
		},
	} {
		name, predict := name, predict
		benchmarks[name] = &benchmark{callCount: len(expected) / gridSize, bidsPerCall: 1, run: func(index int) {
			checkStatus(predict(&rows[index*gridSize*columnCount]))
			if last := expected[(index+1)*gridSize-1]; scores[gridSize-1] != last {
				log.Fatalf("%s: request %d has score %v, but %v in Python", name, index, scores[gridSize-1], last)
			}
		}}
	}
}

func main() {
	directory, benchmarks := os.Args[1], map[string]*benchmark{}
	for _, featureCount := range []string{"0", "3", "10", "32"} {
		benchmarks["Go, "+featureCount+" features"] = createBidBenchmark(directory+"/"+featureCount, false)
	}
	benchmarks["Part, text features"] = createBidBenchmark(directory+"/10", true)
	addBatchAndThreadBenchmarks(benchmarks, directory+"/10")
	addNativeBenchmarks(benchmarks, directory+"/10")
	addLightGBMBenchmarks(benchmarks, directory, must(strconv.Atoi(os.Args[2])))
	for round := 0; round < roundCount; round++ {
		for _, b := range benchmarks {
			b.measureRound()
		}
	}
	for _, b := range benchmarks {
		b.summarizeRounds()
	}
	must(0, json.NewEncoder(os.Stdout).Encode(benchmarks))
}
