package cpu

import (
	"math"
	"math/bits"
)

// rank packs a score and a position so that a higher number is a higher score or, at a tie, a lower position.
func rank(score float32, position int) uint64 {
	key := math.Float32bits(score + 0) // The sum turns -0 into 0.
	key ^= uint32(int32(key)>>31) | 1<<31
	return uint64(key)<<32 | uint64(^uint32(position))
}

// A shortlist keeps the highest of the distinct ranks that it is offered, in the order in which they came.
type shortlist struct {
	room   []uint64
	count  int
	keep   int
	floor  uint64 // what is below this has been beaten keep times
	broken bool   // a score was not finite
	_      cacheLine
}

// shortlistRoom leaves enough slack to make trimming rare.
func shortlistRoom(keep int) int { return 3*keep + blockRows }

func (s *shortlist) reset(keep int) { s.count, s.keep, s.floor, s.broken = 0, keep, 0, false }

func (s *shortlist) offer(rank uint64) {
	if rank >= s.floor {
		s.room[s.count] = rank
		if s.count++; s.count == len(s.room) {
			s.trim()
		}
	}
}

func (s *shortlist) absorb(other *shortlist) {
	s.broken = s.broken || other.broken
	for _, rank := range other.room[:other.count] {
		s.offer(rank)
	}
}

// trim drops all but the best. It finds the lowest of them a byte at a time, which no input can make slow.
func (s *shortlist) trim() {
	if s.count <= s.keep {
		return
	}
	ranks, wanted := s.room[:s.count], int32(s.keep)
	var floor uint64
	for shift := 56; wanted > 0; shift -= 8 {
		var counts [256]int32
		for _, rank := range ranks {
			if digit := (rank ^ floor) >> (shift & 63); digit < 256 {
				counts[digit]++
			}
		}
		digit := 255
		for ; counts[digit] < wanted; digit-- {
			wanted -= counts[digit]
		}
		floor |= uint64(digit) << shift
		if counts[digit] == wanted {
			break
		}
	}
	kept := 0
	for _, rank := range ranks {
		ranks[kept] = rank
		_, below := bits.Sub64(rank, floor, 0) // A branch here would be guessed wrongly.
		kept += 1 - int(below)
	}
	s.count, s.floor = kept, floor
}

// positions writes out the best positions.
func (s *shortlist) positions(dst []int32) {
	s.trim()
	for i, rank := range s.room[:s.count] {
		dst[i] = int32(^uint32(rank))
	}
}
