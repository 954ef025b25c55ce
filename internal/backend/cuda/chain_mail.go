package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
)

// takeOver keeps an earlier stage from writing where a stage does, since nothing would order the two writes.
func (ch *chain) takeOver(stage, earlier *kernels.ChainStage, width, earlierWidth int) bool {
	sink, first := &stage.Sink, &earlier.Sink
	values, staged := sink.Values != 0 && sink.Values == first.Values && earlier.Mail.Values == 0, sink.Staged != 0 && sink.Staged == first.Staged
	if (values || staged) && width != earlierWidth || values && sink.Add == 0 {
		return false
	}
	if values {
		earlier.Mail.Values = ch.reserveMail(driver.SizeOf[float32](width))
		stage.Mail.Old, sink.Add = earlier.Mail.Values, 0
	}
	if staged {
		first.Staged = 0
	}
	if sink.Squares == first.Squares {
		first.Squares = 0
	}
	return true
}

// connect has a product poll for its input, if an earlier stage makes that. It fails if the two do not agree.
func (ch *chain) connect(stage *kernels.ChainStage) bool {
	in := &stage.In
	for i := ch.stages - 1; i >= 0; i-- {
		maker := &ch.args.Stages[i]
		if maker.Sink.Staged != in.Staged {
			continue
		}
		if ch.widths[i] != int(stage.Columns) || in.Squares != 0 && (in.Squares != maker.Sink.Squares || in.Parts*16 != stage.Columns) {
			return false
		}
		if maker.Mail.Staged == 0 {
			maker.Mail.Staged = ch.reserveMail(driver.SizeOf[bf16](ch.widths[i]))
		}
		if in.Squares != 0 && maker.Mail.Squares == 0 {
			maker.Mail.Squares = ch.reserveMail(driver.SizeOf[float32](int(in.Parts)))
		}
		if in.Staged, in.Stride, stage.Polled = ch.mailAt(maker.Mail.Staged), stage.Columns, 1; in.Squares != 0 {
			in.Squares = ch.mailAt(maker.Mail.Squares)
		}
		break
	}
	return true
}

// mailBytes returns the size of a chain's mail in a step of so many tokens. Its last handoverBytes are kept for [handOver].
func mailBytes(tokens int) int { return tokens*tokenMailBytes + handoverBytes }

const tokenMailBytes, handoverBytes = 128 << 10, 56 << 10

// mailLineWords aligns the places in the mail. The first line is left out, since 0 means none.
const mailLineWords = 32

// reserveMail returns a place as in [kernels.StageMail], with so many bytes for each token.
func (ch *chain) reserveMail(bytes int) int32 {
	at := ch.mailWords
	ch.mailWords += kernels.RoundUp(kernels.CeilDiv(int(ch.args.Tokens)*bytes, 4), mailLineWords)
	return int32(at)
}

func (ch *chain) mailAt(place int32) driver.Address {
	return ch.args.Mail.Plus(driver.SizeOf[uint32](int(place)))
}

func (ch *chain) spareMailBytes() int {
	return int(ch.args.MailBytes) - handoverBytes - driver.SizeOf[uint32](ch.mailWords)
}
