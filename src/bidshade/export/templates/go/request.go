package bidshade

// #include "bidshade.h"
import "C"

import (
	"math"
	"strconv"
	"time"
)

// Request describes one auction. Only Value is required: the zero value of every other field is its default.
// Prices are CPM. A Scorer neither modifies nor retains a Request.
type Request struct {
	Value     float64   // the most that the impression is worth
	Floor     float64   // the seller's minimum price
	Placement string    // the placement's identifier
	Campaign  string    // selects a goal and limits in the snapshot, ignoring case and surrounding whitespace
	Features  []Feature // at most MaxFeatures, in any order, with distinct names
	Timestamp time.Time // supplies the hour and the weekday; the zero Time means unknown
	Auction   Auction

	CurrentBid Optional // the bid without bidshade; Some(0) if there would be none
	Pace       Optional // a multiplier on Value, from 0 to 64; 1 if absent
	MinBid     Optional // the lowest price; the campaign's limit if absent
	MaxBid     Optional // the highest price; the campaign's limit if absent
	MaxShade   Optional // the largest fraction to take off CurrentBid, or else off Value; the campaign's if absent
	WinRate    Optional // a target win probability, above 0 and at most 1

	Goal       Goal
	GoalTarget float64 // read only for GoalKeepWins, GoalKeepValue and GoalROAS

	Seed uint64 // any value but 0 makes the bid's exploration reproducible
}

// Result is the outcome of one Request.
type Result struct {
	Price        float64 // CPM; 0 for no bid, and after an error
	BindingLimit Limit
	ModelVersion uint64 // the version of the snapshot that computed Price
	Err          error  // identifies the failed requests of a batch; Bid also returns it
}

// Optional is a number that may be absent. Its zero value is absent, which differs from Some(0).
type Optional struct {
	value float64
	isSet bool
}

// Some returns an Optional that is present. A Request with Some(NaN) is invalid.
func Some(value float64) Optional { return Optional{value, true} }

// Get returns the number, and whether it is present.
func (o Optional) Get() (float64, bool) { return o.value, o.isSet }

// MaxFeatures is the maximum length of Request.Features.
const MaxFeatures = C.BIDSHADE_MAX_FEATURES

// Feature is a named input of the model. Create one with Text or Number.
type Feature struct {
	name, text string
	number     Optional
}

// Text returns a feature with a string value. An empty value means missing.
func Text(name, value string) Feature { return Feature{name: name, text: value} }

// Number returns a feature with a numeric value. NaN means missing. Number(name, 7) equals Text(name, "7").
// Pass an integer above 2^53, such as an identifier, as Text.
func Number(name string, value float64) Feature { return Feature{name: name, number: Some(value)} }

// maxNumberBytes bounds the output of appendNumber: a sign, "0." and up to 324 decimal places.
const maxNumberBytes = 327

// appendNumber appends the text that Python's bidshade gives a float category, since the model hashes that text.
func appendNumber(text []byte, number float64) []byte {
	switch {
	case math.IsNaN(number):
		return text
	case math.IsInf(number, 1):
		return append(text, "inf"...)
	case math.IsInf(number, -1):
		return append(text, "-inf"...)
	case number != math.Trunc(number):
		return appendFraction(text, number)
	case math.Abs(number) < 1<<63:
		return strconv.AppendInt(text, int64(number), 10)
	default:
		return strconv.AppendFloat(text, number, 'f', 0, 64)
	}
}

// appendFraction appends the shortest round-trip decimal of a finite number that is not whole.
func appendFraction(text []byte, number float64) []byte {
	// A decimal of at most 15 digits that parses to number is unique, and is far cheaper to find than the general case.
	const scale = 1e9
	magnitude := math.Abs(number)
	scaled := uint64(magnitude*scale + 0.5)
	if magnitude >= 1e6 || float64(scaled)/scale != magnitude {
		return strconv.AppendFloat(text, number, 'f', -1, 64)
	}
	if number < 0 {
		text = append(text, '-')
	}
	text = strconv.AppendUint(text, scaled/scale, 10)
	pointIndex := len(text)
	text = strconv.AppendUint(text, scale+scaled%scale, 10) // the leading 1 preserves the fraction's leading zeros
	text[pointIndex] = '.'
	for text[len(text)-1] == '0' {
		text = text[:len(text)-1]
	}
	return text
}

// Auction is an auction type. Only FirstPrice bids are shaded; the others get CurrentBid or, without it, Value.
type Auction int32

// The auction types.
const (
	FirstPrice  Auction = C.BIDSHADE_FIRST_PRICE
	SecondPrice Auction = C.BIDSHADE_SECOND_PRICE
	FixedPrice  Auction = C.BIDSHADE_FIXED_PRICE
)

// Goal is the objective of a bid.
type Goal int32

// The goals.
const (
	GoalDefault   Goal = C.BIDSHADE_GOAL_DEFAULT    // the campaign's goal, or else the policy's objective
	GoalSurplus   Goal = C.BIDSHADE_GOAL_SURPLUS    // maximize value minus spend
	GoalKeepWins  Goal = C.BIDSHADE_GOAL_KEEP_WINS  // GoalTarget is a fraction, above 0 and at most 1
	GoalKeepValue Goal = C.BIDSHADE_GOAL_KEEP_VALUE // GoalTarget is a fraction, above 0 and at most 1
	GoalROAS      Goal = C.BIDSHADE_GOAL_ROAS       // GoalTarget is value / spend, above 0 and at most 1000
	GoalValue     Goal = C.BIDSHADE_GOAL_VALUE      // maximize the value bought
)

// Limit identifies what determined a price or prevented a bid, if not the policy alone.
type Limit int32

// The binding limits.
const (
	LimitNone     Limit = C.BIDSHADE_LIMIT_NONE
	LimitFloor    Limit = C.BIDSHADE_LIMIT_FLOOR
	LimitValue    Limit = C.BIDSHADE_LIMIT_VALUE
	LimitMinBid   Limit = C.BIDSHADE_LIMIT_MIN_BID
	LimitMaxBid   Limit = C.BIDSHADE_LIMIT_MAX_BID
	LimitMaxShade Limit = C.BIDSHADE_LIMIT_MAX_SHADE
	LimitPace     Limit = C.BIDSHADE_LIMIT_PACE
)

var limitNames = [...]string{"none", "floor", "value", "min_bid", "max_bid", "max_shade", "pace"}

// String returns the limit's name as in bidshade's other interfaces, such as "max_bid", or "none".
func (l Limit) String() string {
	if l < 0 || int(l) >= len(limitNames) {
		return "Limit(" + strconv.Itoa(int(l)) + ")"
	}
	return limitNames[l]
}
