; The thread pool. It is native code because handing work to a Python thread takes tens of
; microseconds. Threads and locks are CPython's portable ones, which need no GIL.

; What pool.py packs for a launch. The kernel's arguments follow it.
%Launch = type {
  ptr,  ; 0 the kernel
  i64,  ; 1 bytes of shared memory
  i64,  ; 2 bytes of scratch memory: shared memory, then the gangs' contexts
  ptr,  ; 3 the pool
  i64,  ; 4 bytes of the logs, their cursors included
  i64,  ; 5 cubes
  i64,  ; 6 cubes in a chunk
  i64,  ; 7 helpers wanted
  ptr   ; 8 OpenMP's `GOMP_parallel`, if its threads stand in for the pool's
}
%Job = type {
  ptr,  ; 0 the launch
  i64,  ; 1 not 0 once a thread has found scratch memory
  ptr,  ; 2 the logs, made when a record first needs them
  i64,  ; 3 not 0 once a signal's handler has raised an exception
  i64,  ; 4 when to run those handlers next, in nanoseconds, or 0 before the first safepoint
  ptr,  ; 5 the caller's Python thread state
  ptr,  ; 6 the workers among whose ranges the cubes are dealt
  i64   ; 7 how many those are
}
; A pool is an array of workers. The first stands for the caller: its state says that the pool is in
; use, its lock is never released, so that waiting for it is a sleep, and in place of a job it has
; the identity of Python's main thread.
%Worker = type {
  i64,  ; 0 state: 0 idle, 1 asleep, 2 asked, 3 running
  ptr,  ; 1 the lock that it sleeps on
  ptr,  ; 2 the job
  i64,  ; 3 the first cube of its range that nobody has taken
  i64,  ; 4 the end of that range
  [11 x i64]  ; keeps workers on cache lines of their own
}

declare ptr @PyMem_RawMalloc(i64)
declare ptr @PyMem_RawCalloc(i64, i64)
declare void @PyMem_RawFree(ptr)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @PyThread_get_thread_ident()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare i32 @read_clock(ptr, ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i64 @llvm.umin.i64(i64, i64)

; It is called at kernels' safepoints and between chunks. Python runs signals' handlers only on its
; main thread, which takes the GIL for that ten times a second. If one raises, as Ctrl-C's does, the
; launch is given up.
define i1 @should_stop(ptr %job) nounwind {
  %clock = alloca i64
  %stop_field = getelementptr %Job, ptr %job, i64 0, i32 3
  %due_field = getelementptr %Job, ptr %job, i64 0, i32 4
  %state_field = getelementptr %Job, ptr %job, i64 0, i32 5
  %stop = load atomic i64, ptr %stop_field monotonic, align 8
  %is_stopped = icmp ne i64 %stop, 0
  br i1 %is_stopped, label %stopped, label %identify
identify:
  %launch = load ptr, ptr %job
  %fields = load %Launch, ptr %launch
  %pool = extractvalue %Launch %fields, 3
  %main_field = getelementptr %Worker, ptr %pool, i64 0, i32 2
  %main_thread = load i64, ptr %main_field
  %thread = call i64 @PyThread_get_thread_ident()
  %is_main = icmp eq i64 %thread, %main_thread
  br i1 %is_main, label %time, label %go_on
time:
  call i32 @read_clock(ptr %clock, ptr null)
  %now = load i64, ptr %clock
  %due = load i64, ptr %due_field
  %is_due = icmp sge i64 %now, %due
  br i1 %is_due, label %postpone, label %go_on
postpone:
  %later = add i64 %now, 100000000
  store i64 %later, ptr %due_field
  %is_first = icmp eq i64 %due, 0
  br i1 %is_first, label %go_on, label %handle
handle:
  %state = load ptr, ptr %state_field
  call void @PyEval_RestoreThread(ptr %state)
  %outcome = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  %has_raised = icmp ne i32 %outcome, 0
  br i1 %has_raised, label %give_up, label %go_on
give_up:
  store atomic i64 1, ptr %stop_field monotonic, align 8
  br label %stopped
stopped:
  ret i1 true
go_on:
  ret i1 false
}

; Runs chunks of a worker's range of cubes until none is left.
define internal void @take_range(ptr %job, ptr %worker, ptr %shared) nounwind {
  %launch = load ptr, ptr %job
  %fields = load %Launch, ptr %launch
  %kernel = extractvalue %Launch %fields, 0
  %shared_bytes = extractvalue %Launch %fields, 1
  %cubes = extractvalue %Launch %fields, 5
  %chunk = extractvalue %Launch %fields, 6
  %arguments = getelementptr %Launch, ptr %launch, i64 1
  %contexts = getelementptr i8, ptr %shared, i64 %shared_bytes
  %next = getelementptr %Worker, ptr %worker, i64 0, i32 3
  %limit_field = getelementptr %Worker, ptr %worker, i64 0, i32 4
  %limit = load i64, ptr %limit_field
  %untaken = load atomic i64, ptr %next monotonic, align 8
  %has_any = icmp ult i64 %untaken, %limit
  br i1 %has_any, label %take, label %return
take:
  %first = atomicrmw add ptr %next, i64 %chunk monotonic
  %is_left = icmp ult i64 %first, %limit
  br i1 %is_left, label %run, label %return
run:
  %reach = add i64 %first, %chunk
  %end = call i64 @llvm.umin.i64(i64 %reach, i64 %limit)
  call void %kernel(ptr %job, ptr %arguments, ptr %shared, ptr %contexts, i64 %first, i64 %end)
  %is_last = icmp eq i64 %end, %cubes
  br i1 %is_last, label %return, label %look
look:
  %stops = call i1 @should_stop(ptr %job)
  br i1 %stops, label %return, label %take
return:
  ret void
}

; Runs a worker's own range, whose data its core may still hold from the last launch. Then it helps
; with the others, in turn. Without scratch memory it takes no cube.
define internal void @take_ranges(ptr %job, ptr %own) nounwind {
  %launch = load ptr, ptr %job
  %bytes_field = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %scratch_bytes = load i64, ptr %bytes_field
  %found_field = getelementptr %Job, ptr %job, i64 0, i32 1
  %stop_field = getelementptr %Job, ptr %job, i64 0, i32 3
  %workers_field = getelementptr %Job, ptr %job, i64 0, i32 6
  %count_field = getelementptr %Job, ptr %job, i64 0, i32 7
  %workers = load ptr, ptr %workers_field
  %count = load i64, ptr %count_field
  %past = getelementptr %Worker, ptr %workers, i64 %count
  %needs_scratch = icmp ne i64 %scratch_bytes, 0
  br i1 %needs_scratch, label %allocate, label %align
allocate:
  %padded = add i64 %scratch_bytes, 64
  %allocated = call ptr @PyMem_RawMalloc(i64 %padded)
  %failed = icmp eq ptr %allocated, null
  br i1 %failed, label %return, label %found
found:
  store atomic i64 1, ptr %found_field monotonic, align 8
  br label %align
align:
  %scratch = phi ptr [null, %0], [%allocated, %found]
  %address = ptrtoint ptr %scratch to i64
  %negated = sub i64 0, %address
  %padding = and i64 %negated, 63
  %shared = getelementptr i8, ptr %scratch, i64 %padding
  br label %look
look:
  %worker = phi ptr [%own, %align], [%next_worker, %take]
  %stop = load atomic i64, ptr %stop_field monotonic, align 8
  %is_stopped = icmp ne i64 %stop, 0
  br i1 %is_stopped, label %free, label %take
take:
  call void @take_range(ptr %job, ptr %worker, ptr %shared)
  %following = getelementptr %Worker, ptr %worker, i64 1
  %wraps = icmp eq ptr %following, %past
  %next_worker = select i1 %wraps, ptr %workers, ptr %following
  %is_round = icmp eq ptr %next_worker, %own
  br i1 %is_round, label %free, label %look
free:
  br i1 %needs_scratch, label %release, label %return
release:
  call void @PyMem_RawFree(ptr %scratch)
  br label %return
return:
  ret void
}

; Gives each of `count` workers a range of the cubes. They differ in length by one at most.
define internal void @deal(ptr %job, ptr %workers, i64 %count) nounwind {
  %workers_field = getelementptr %Job, ptr %job, i64 0, i32 6
  %count_field = getelementptr %Job, ptr %job, i64 0, i32 7
  store ptr %workers, ptr %workers_field
  store i64 %count, ptr %count_field
  %launch = load ptr, ptr %job
  %cubes_field = getelementptr %Launch, ptr %launch, i64 0, i32 5
  %cubes = load i64, ptr %cubes_field
  %each = udiv i64 %cubes, %count
  %spare = urem i64 %cubes, %count
  br label %give
give:
  %number = phi i64 [0, %0], [%next_number, %give]
  %first = phi i64 [0, %0], [%end, %give]
  %gets_spare = icmp ult i64 %number, %spare
  %extra = zext i1 %gets_spare to i64
  %length = add i64 %each, %extra
  %end = add i64 %first, %length
  %first_field = getelementptr %Worker, ptr %workers, i64 %number, i32 3
  %end_field = getelementptr %Worker, ptr %workers, i64 %number, i32 4
  store i64 %first, ptr %first_field
  store i64 %end, ptr %end_field
  %next_number = add i64 %number, 1
  %is_last = icmp eq i64 %next_number, %count
  br i1 %is_last, label %return, label %give
return:
  ret void
}

; For threads that are not the pool's, which all take from one range.
define internal void @take_all(ptr %job) nounwind {
  %workers_field = getelementptr %Job, ptr %job, i64 0, i32 6
  %only = load ptr, ptr %workers_field
  call void @take_ranges(ptr %job, ptr %only)
  ret void
}

; A worker's whole life. It spins for a while after a job, since another often follows.
define void @work(ptr %worker) nounwind {
  %lock_field = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %job_field = getelementptr %Worker, ptr %worker, i64 0, i32 2
  %lock = load ptr, ptr %lock_field
  br label %start
start:
  br label %look
look:
  %spins = phi i32 [0, %start], [%more_spins, %spin]
  %state = load atomic i64, ptr %worker monotonic, align 8
  %is_asked = icmp eq i64 %state, 2
  br i1 %is_asked, label %accept, label %spin
spin:
  %more_spins = add i32 %spins, 1
  %is_tired = icmp eq i32 %more_spins, 1000000
  br i1 %is_tired, label %doze, label %look
doze:
  %dozing = cmpxchg ptr %worker, i64 0, i64 1 acq_rel acquire
  %is_asleep = extractvalue {i64, i1} %dozing, 1
  br i1 %is_asleep, label %sleep, label %start
sleep:
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 -1, i32 0)
  br label %start
accept:
  %accepting = cmpxchg ptr %worker, i64 2, i64 3 acq_rel acquire
  %is_accepted = extractvalue {i64, i1} %accepting, 1
  br i1 %is_accepted, label %run, label %start
run:
  %job = load ptr, ptr %job_field
  call void @take_ranges(ptr %job, ptr %worker)
  store atomic i64 0, ptr %worker release, align 8
  br label %start
}

; Asks workers 1 to `helpers`, works beside them, and waits for those that had started.
define internal void @share(ptr %job, ptr %pool, i64 %helpers) nounwind {
  %nap_field = getelementptr %Worker, ptr %pool, i64 0, i32 1
  %nap = load ptr, ptr %nap_field
  %threads = add i64 %helpers, 1
  call void @deal(ptr %job, ptr %pool, i64 %threads)
  br label %ask
ask:
  %number = phi i64 [1, %0], [%next_number, %asked]
  %worker = getelementptr %Worker, ptr %pool, i64 %number
  %job_field = getelementptr %Worker, ptr %worker, i64 0, i32 2
  store ptr %job, ptr %job_field
  %state = atomicrmw xchg ptr %worker, i64 2 acq_rel
  %is_asleep = icmp eq i64 %state, 1
  br i1 %is_asleep, label %wake, label %asked
wake:
  %lock_field = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %lock = load ptr, ptr %lock_field
  call void @PyThread_release_lock(ptr %lock)
  br label %asked
asked:
  %next_number = add i64 %number, 1
  %is_last = icmp eq i64 %number, %helpers
  br i1 %is_last, label %work, label %ask
work:
  call void @take_ranges(ptr %job, ptr %pool)
  br label %withdraw
withdraw:
  %left = phi i64 [%helpers, %work], [%fewer, %joined]
  %helper = getelementptr %Worker, ptr %pool, i64 %left
  cmpxchg ptr %helper, i64 2, i64 0 acq_rel acquire
  br label %look
look:
  %spins = phi i64 [0, %withdraw], [%more_spins, %spin], [%more_spins, %sleep]
  %now = load atomic i64, ptr %helper acquire, align 8
  %is_running = icmp eq i64 %now, 3
  br i1 %is_running, label %spin, label %joined
spin:
  %more_spins = add i64 %spins, 1
  %is_tired = icmp ugt i64 %more_spins, 1000000
  br i1 %is_tired, label %sleep, label %look
sleep:
  call i32 @PyThread_acquire_lock_timed(ptr %nap, i64 20, i32 0)
  call i1 @should_stop(ptr %job)
  br label %look
joined:
  %fewer = sub i64 %left, 1
  %is_done = icmp eq i64 %fewer, 0
  br i1 %is_done, label %return, label %withdraw
return:
  ret void
}

; Returns null, or the logs, or 1 if memory ran out, or 2 if it was stopped. It is called without the
; GIL. If another thread has the pool, it runs alone.
define ptr @launch(ptr %launch, ptr %thread_state) nounwind {
  %job = alloca %Job
  %begun = insertvalue %Job zeroinitializer, ptr %launch, 0
  %fresh = insertvalue %Job %begun, ptr %thread_state, 5
  store %Job %fresh, ptr %job
  %only = alloca %Worker, align 64
  call void @deal(ptr %job, ptr %only, i64 1)
  %fields = load %Launch, ptr %launch
  %helpers = extractvalue %Launch %fields, 7
  %pool = extractvalue %Launch %fields, 3
  %in_parallel = extractvalue %Launch %fields, 8
  %is_lent = icmp ne ptr %in_parallel, null
  br i1 %is_lent, label %borrow, label %weigh
borrow:
  call void %in_parallel(ptr @take_all, ptr %job, i32 0, i32 0)
  br label %return
weigh:
  %wants_help = icmp ne i64 %helpers, 0
  br i1 %wants_help, label %claim, label %alone
claim:
  %was_in_use = atomicrmw xchg ptr %pool, i64 1 acquire
  %is_ours = icmp eq i64 %was_in_use, 0
  br i1 %is_ours, label %together, label %alone
together:
  call void @share(ptr %job, ptr %pool, i64 %helpers)
  store atomic i64 0, ptr %pool release, align 8
  br label %return
alone:
  call void @take_all(ptr %job)
  br label %return
return:
  %finished = load %Job, ptr %job
  %found = extractvalue %Job %finished, 1
  %logs = extractvalue %Job %finished, 2
  %scratch_bytes = extractvalue %Launch %fields, 2
  %needs_none = icmp eq i64 %scratch_bytes, 0
  %has_found = icmp ne i64 %found, 0
  %has_run = or i1 %needs_none, %has_found
  %result = select i1 %has_run, ptr %logs, ptr inttoptr (i64 1 to ptr)
  %stop = extractvalue %Job %finished, 3
  %is_stopped = icmp ne i64 %stop, 0
  br i1 %is_stopped, label %discard, label %done
done:
  ret ptr %result
discard:
  %is_missing = icmp eq ptr %logs, inttoptr (i64 1 to ptr)
  %allocated = select i1 %is_missing, ptr null, ptr %logs
  call void @PyMem_RawFree(ptr %allocated)
  ret ptr inttoptr (i64 2 to ptr)
}

; The logs are as records.py describes them, after their two cursors.
define void @append_record(ptr %job, ptr %record, i64 %log, i64 %start, i64 %capacity, i64 %words) nounwind {
  %logs_field = getelementptr %Job, ptr %job, i64 0, i32 2
  %existing = load atomic ptr, ptr %logs_field acquire, align 8
  %is_first = icmp eq ptr %existing, null
  br i1 %is_first, label %allocate, label %check
allocate:
  %launch = load ptr, ptr %job
  %bytes_field = getelementptr %Launch, ptr %launch, i64 0, i32 4
  %bytes = load i64, ptr %bytes_field
  %allocated = call ptr @PyMem_RawCalloc(i64 %bytes, i64 1)
  %failed = icmp eq ptr %allocated, null
  %offered = select i1 %failed, ptr inttoptr (i64 1 to ptr), ptr %allocated
  %exchange = cmpxchg ptr %logs_field, ptr null, ptr %offered acq_rel acquire
  %rival = extractvalue {ptr, i1} %exchange, 0
  %has_won = extractvalue {ptr, i1} %exchange, 1
  br i1 %has_won, label %check, label %yield
yield:
  call void @PyMem_RawFree(ptr %allocated)
  br label %check
check:
  %logs = phi ptr [%existing, %0], [%offered, %allocate], [%rival, %yield]
  %is_missing = icmp eq ptr %logs, inttoptr (i64 1 to ptr)
  br i1 %is_missing, label %return, label %reserve
reserve:
  %cursor = getelementptr i64, ptr %logs, i64 %log
  %first = atomicrmw add ptr %cursor, i64 %words monotonic
  %end = add i64 %first, %words
  %fits = icmp ule i64 %end, %capacity
  br i1 %fits, label %copy, label %return
copy:
  %position = add i64 %start, %first
  %after_cursors = getelementptr i64, ptr %logs, i64 2
  %place = getelementptr i64, ptr %after_cursors, i64 %position
  %record_bytes = mul i64 %words, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %place, ptr %record, i64 %record_bytes, i1 false)
  br label %return
return:
  ret void
}
