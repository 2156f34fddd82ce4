package bidshade

// #include <stdlib.h>
// #include "bidshade.h"
import "C"

import (
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

// chunkSize is the number of requests in one native call. It bounds the memory of a workspace.
const chunkSize = 32

// callMemory holds the fixed-size arguments of a native call. It is C memory, as is everything that it points to.
// Passing Go memory instead would move the caller's Request to the heap, and cgo forbids nested Go pointers.
type callMemory struct {
	workspace   C.bidshade_workspace
	requests    [chunkSize]C.bidshade_request
	results     [chunkSize]C.bidshade_result
	probability C.double
}

// workspace is the memory that one call uses exclusively.
type workspace struct {
	// model is nil while the workspace is idle. Setting it claims the workspace and, as a hazard pointer, keeps that
	// model mapped.
	model    atomic.Pointer[C.bidshade_model]
	memory   *callMemory
	features []C.bidshade_feature
	text     []byte
	_        [192]byte // prevents false sharing between workspaces
}

// workspacePool hands out workspaces without a lock. In the steady state, each processor reuses its own.
type workspacePool struct {
	all    atomic.Pointer[[]*workspace] // only grows
	recent sync.Pool                    // a hint only: it may drop or duplicate members of all
	cursor atomic.Uint32                // advanced only when the hint is missing or busy
}

// claim returns a workspace whose model it has changed from nil to model.
func (p *workspacePool) claim(model *C.bidshade_model) *workspace {
	if w, ok := p.recent.Get().(*workspace); ok && w.model.CompareAndSwap(nil, model) {
		return w
	}
	for {
		all := p.all.Load()
		for range *all {
			if w := (*all)[p.cursor.Add(1)%uint32(len(*all))]; w.model.CompareAndSwap(nil, model) {
				return w
			}
		}
		p.all.CompareAndSwap(all, addWorkspaces(*all, len(*all)))
	}
}

func (p *workspacePool) release(w *workspace) {
	w.model.Store(nil)
	p.recent.Put(w)
}

// waitUntilUnused returns once no call uses model, which must no longer be the scorer's current one.
func (p *workspacePool) waitUntilUnused(model *C.bidshade_model) {
	for _, w := range *p.all.Load() {
		for w.model.Load() == model {
			time.Sleep(50 * time.Microsecond)
		}
	}
}

// addWorkspaces returns a copy of existing with count new workspaces, which have no C memory until their first use.
func addWorkspaces(existing []*workspace, count int) *[]*workspace {
	all := append([]*workspace(nil), existing...)
	for ; count > 0; count-- {
		all = append(all, new(workspace))
	}
	return &all
}

func (w *workspace) allocateMemory() {
	w.memory = &allocateArray[callMemory](1)[0]
	seed := new(maphash.Hash).Sum64() // random for each Hash, whereas math/rand is unseeded before Go 1.20
	C.bidshade_init_workspace(&w.memory.workspace, C.uint64_t(seed))
}

func (w *workspace) freeMemory() {
	C.free(unsafe.Pointer(w.memory))
	freeArray(w.features)
	freeArray(w.text)
	w.memory, w.features, w.text = nil, nil, nil
}

// allocateArray returns C memory. It is zeroed, because Go's write barrier reads the old value of a pointer field.
func allocateArray[T any](length int) []T {
	var element T
	address := C.calloc(C.size_t(length), C.size_t(unsafe.Sizeof(element)))
	if address == nil {
		panic("bidshade: calloc failed: out of memory")
	}
	return unsafe.Slice((*T)(address), length)
}

func freeArray[T any](array []T) {
	if array != nil {
		C.free(unsafe.Pointer(&array[0]))
	}
}

// reserveArray makes *array longer than length, without preserving its content.
func reserveArray[T any](array *[]T, length int) {
	if len(*array) <= length {
		previous := *array
		*array = allocateArray[T](2*length + 1)
		freeArray(previous)
	}
}

var defaultRequest = func() (request C.bidshade_request) {
	C.bidshade_init_request(&request)
	return request
}()

// encodeRequests copies at most chunkSize requests to C memory, and returns the first copy. Pass that pointer to C:
// for the expression &w.memory.requests[0], cgo's pointer check would copy the whole array to the heap.
func (w *workspace) encodeRequests(requests []Request) *C.bidshade_request {
	featureCount, byteCount := 0, 0
	for index := range requests {
		request := &requests[index]
		featureCount += len(request.Features)
		byteCount += len(request.Placement) + len(request.Campaign)
		for featureIndex := range request.Features {
			feature := &request.Features[featureIndex]
			byteCount += len(feature.name) + len(feature.text) + maxNumberBytes
		}
	}
	reserveArray(&w.features, featureCount)
	reserveArray(&w.text, byteCount)

	features, text := w.features, textWriter{w.text}
	for index := range requests {
		request, target := &requests[index], &w.memory.requests[index]
		encodeScalars(target, request)
		target.placement, target.campaign = text.writeString(request.Placement), text.writeString(request.Campaign)
		target.features, target.feature_count = &features[0], C.size_t(len(request.Features))
		for featureIndex := range request.Features {
			feature, encoded := &request.Features[featureIndex], &features[featureIndex]
			encoded.name = text.writeString(feature.name)
			if feature.number.isSet {
				encoded.value = text.advance(len(appendNumber(text.unused[:0], feature.number.value)))
			} else {
				encoded.value = text.writeString(feature.text)
			}
		}
		features = features[len(request.Features):]
	}
	return &w.memory.requests[0]
}

func encodeScalars(target *C.bidshade_request, request *Request) {
	*target = defaultRequest
	target.value, target.floor = C.double(request.Value), C.double(request.Floor)
	target.goal, target.goal_target = C.int32_t(request.Goal), C.double(request.GoalTarget)
	target.auction, target.seed = C.int32_t(request.Auction), C.uint64_t(request.Seed)
	if !request.Timestamp.IsZero() {
		target.timestamp = C.double(float64(request.Timestamp.Unix()) + float64(request.Timestamp.Nanosecond())/1e9)
	}
	encodeOptional(&target.current_bid, request.CurrentBid)
	encodeOptional(&target.pace, request.Pace)
	encodeOptional(&target.min_bid, request.MinBid)
	encodeOptional(&target.max_bid, request.MaxBid)
	encodeOptional(&target.max_shade, request.MaxShade)
	encodeOptional(&target.win_rate, request.WinRate)
}

func encodeOptional(target *C.double, number Optional) {
	if number.value != number.value {
		*target = -1 // the library reads NaN as absent, but rejects -1 with the field's own status
	} else if number.isSet {
		*target = C.double(number.value)
	}
}

// textWriter fills a C buffer that has room for all of its strings and one more byte.
type textWriter struct{ unused []byte }

func (t *textWriter) writeString(text string) C.bidshade_string {
	return t.advance(copy(t.unused, text))
}

// advance consumes and returns the next length bytes.
func (t *textWriter) advance(length int) C.bidshade_string {
	data := (*C.char)(unsafe.Pointer(&t.unused[0]))
	t.unused = t.unused[length:]
	return C.bidshade_string{data: data, length: C.size_t(length)}
}

func decodeResult(result *C.bidshade_result) Result {
	return Result{
		Price:        float64(result.price),
		BindingLimit: Limit(result.binding_limit),
		ModelVersion: uint64(result.model_version),
		Err:          convertStatus(C.int(result.status)),
	}
}
