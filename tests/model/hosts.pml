/* A source and its relay on another host (src/relay/exchange.h), and the proxies between them
 * (src/transports/nixl/proxy.cpp). scripts/check_model.sh runs this through Spin.
 *
 * The source makes two calls, each of any number of chunks. A box is one cell that says for which
 * chunk it was written. A transfer reads its box at any time after the signal, and transfers of
 * different flags overtake each other. */

#define CALLS 2
#define CHUNKS 4
#define DEPTH 3

#define SOURCE 0
#define RELAY 1
#define AT(side, chunk) ((side) * DEPTH + (chunk) % DEPTH)
#define OTHER(at) (((at) + DEPTH) % (2 * DEPTH))
#define EPOCH(chunk) (CHUNKS * call + (chunk) + 1)
#define GARBAGE 255

/* Options come from the environment, so that one compiled verifier serves all. */
bool faults; /* A proxy may die at any moment. */
bool restarts; /* The relay resynchronises in place of its second call. */
bool flag_first, early_reuse, no_deadline, notice_first, stale_flags; /* Deliberate breaks. */

/* The properties. A violation is reported under its name. */
bool no_hang = true, sound_output = true, no_false_alarm = true;
#define CHECK(property, holds) property = (holds); assert(property)

byte outbox[2 * DEPTH], inbox[2 * DEPTH];
byte outgoing[2 * DEPTH], incoming[2 * DEPTH]; /* Flags. */
byte payload[DEPTH], heard_payload[DEPTH]; /* The source's number of chunks. */

/* A proxy's own memory. */
byte sent[2 * DEPTH], sent_payload[DEPTH];
mtype = {idle, posted, written, notified};
mtype transfer[2 * DEPTH] = idle;

bool failed[2], has_notice[2], is_dead[2], has_ended[2];

#define IS_QUIET(at) (transfer[at] == idle && outgoing[at] == sent[at])
#define ALL_QUIET(side) (IS_QUIET(AT(side, 0)) && IS_QUIET(AT(side, 1)) && IS_QUIET(AT(side, 2)))
#define IS_BROKEN (is_dead[SOURCE] || is_dead[RELAY])

inline raise(at) {
  incoming[OTHER(at)] = sent[at];
  if
  :: at < DEPTH -> heard_payload[at] = sent_payload[at]
  :: else
  fi
}

/* One flag of one proxy, with the peer's proxy as its receiver. */
proctype Flag(byte at) {
end:
  do
  :: d_step {
      !IS_BROKEN && transfer[at] == idle && outgoing[at] != sent[at] ->
      sent[at] = outgoing[at];
      transfer[at] = posted;
      if
      :: at < DEPTH -> sent_payload[at] = payload[at]
      :: else
      fi
    }
  :: d_step {
      !IS_BROKEN && transfer[at] == (flag_first -> notified : posted) ->
      inbox[OTHER(at)] = outbox[at];
      transfer[at] = (flag_first -> idle : written)
    }
  :: d_step {
      !IS_BROKEN && transfer[at] == (flag_first -> posted : written) ->
      raise(at);
      transfer[at] = (flag_first -> notified : idle)
    }
  od
}

proctype Notices(byte side) {
end:
  if
  :: d_step {
      failed[side] && !IS_BROKEN && (notice_first || ALL_QUIET(side)) -> has_notice[1 - side] = true
    }
  :: d_step { faults && !IS_BROKEN -> is_dead[side] = true }
  fi
}

/* No deadline passes while both proxies live, so if the ranks needed one, the model would hang. */
inline await(side, chunk) {
  if
  :: incoming[AT(side, chunk)] == EPOCH(chunk) || failed[side]
  :: stale_flags && incoming[AT(side, chunk)] != 0
  :: d_step {
      incoming[AT(side, chunk)] != EPOCH(chunk) && (has_notice[side] || IS_BROKEN && !no_deadline) ->
      failed[side] = true
    }
  fi
}

inline pack() {
  d_step {
    if
    :: !failed[SOURCE] ->
      outbox[AT(SOURCE, packed)] = EPOCH(packed);
      payload[packed % DEPTH] = chunks;
      outgoing[AT(SOURCE, packed)] = EPOCH(packed)
    :: else
    fi;
    packed++
  }
}

inline sum() {
  await(SOURCE, summed);
  d_step {
    CHECK(sound_output, failed[SOURCE] || inbox[AT(SOURCE, summed)] == EPOCH(summed));
    summed++
  }
}

/* The order of src/relay/call.cpp, without the rounds in between. */
proctype Source() {
  byte call, chunks, packed, summed;
  do
  :: call == CALLS -> break
  :: else ->
    atomic {
      select(chunks : 1 .. CHUNKS);
      packed = 0;
      summed = 0
    }
    do
    :: packed < chunks && (packed < summed + DEPTH || early_reuse) -> pack()
    :: else ->
      if
      :: summed < chunks -> sum()
      :: else -> break
      fi
    od;
    atomic {
      CHECK(no_false_alarm, !failed[SOURCE] || IS_BROKEN || restarts && call > 0);
      call++
    }
  od;
  has_ended[SOURCE] = true
}

proctype Relay() {
  byte call, chunk, chunks;
  do
  :: call == CALLS -> break
  :: call == 1 && restarts -> failed[RELAY] = true; break
  :: else ->
    chunk = 0;
    chunks = 1;
    do
    :: chunk >= chunks -> break
    :: else ->
      await(RELAY, chunk);
      d_step {
        if
        :: !failed[RELAY] ->
          chunks = heard_payload[chunk % DEPTH];
          outbox[AT(RELAY, chunk)] =
            (inbox[AT(RELAY, chunk)] == EPOCH(chunk) -> EPOCH(chunk) : GARBAGE);
          outgoing[AT(RELAY, chunk)] = EPOCH(chunk)
        :: else
        fi;
        chunk++
      }
    od;
    call++
  od;
  has_ended[RELAY] = true
}

c_decl {
  \#include <stdlib.h>
}

init {
  byte at;
  atomic {
    c_code {
      now.faults = getenv("faults") != 0;
      now.restarts = getenv("restarts") != 0;
      now.flag_first = getenv("flag_first") != 0;
      now.early_reuse = getenv("early_reuse") != 0;
      now.no_deadline = getenv("no_deadline") != 0;
      now.notice_first = getenv("notice_first") != 0;
      now.stale_flags = getenv("stale_flags") != 0;
    };
    for (at : 0 .. 2 * DEPTH - 1) { run Flag(at) }
    run Notices(SOURCE);
    run Notices(RELAY);
    run Source();
    run Relay()
  }
  timeout;
  CHECK(no_hang, has_ended[SOURCE] && has_ended[RELAY])
}
