; Builtin functions that do most of a replayed call's work. They use the types of the other files.

declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyErr_Occurred()
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare ptr @Py_NewRef(ptr)

; What pool.py packs for a launch that lacks only its addresses.
%Prepared = type {
  ptr,       ; 0 None
  ptr,       ; 1 what takes the launch's logs, if it has any
  i64,       ; 2 bytes of the %Launch and its arguments, which follow the offsets
  [0 x i64]  ; 3 the offset of each address among those bytes
}
; What it packs to say which arrays a call has.
%Expected = type {
  ptr,  ; 0 None
  i64,  ; 1 bytes of an object's header, which ends with its type
  ptr,  ; 2 NumPy's type of array
  i64,  ; 3 words in the layouts
  i64,  ; 4 the bits of an address that matter
  i64,  ; 5 the flags that matter, which are other bits
  [0 x {ptr, i64}]  ; 6 each array's dtype and rank
}
@one_address = internal constant [2 x i8] c"K\00"

; Takes one address or more. They go into a copy, since other threads may be launching too.
define ptr @launch_prepared(ptr %self, ptr %addresses, i64 %count) nounwind {
  %packed = call ptr @PyBytes_AsString(ptr %self)
  %prepared = load %Prepared, ptr %packed
  %bytes = extractvalue %Prepared %prepared, 2
  %template = getelementptr %Prepared, ptr %packed, i64 0, i32 3, i64 %count
  %launch = alloca i8, i64 %bytes, align 16
  call void @llvm.memcpy.p0.p0.i64(ptr %launch, ptr %template, i64 %bytes, i1 false)
  br label %fill
fill:
  %n = phi i64 [0, %0], [%next, %fill]
  %object_field = getelementptr ptr, ptr %addresses, i64 %n
  %object = load ptr, ptr %object_field
  %address = call ptr @PyLong_AsVoidPtr(ptr %object)
  %offset_field = getelementptr %Prepared, ptr %packed, i64 0, i32 3, i64 %n
  %offset = load i64, ptr %offset_field
  %place = getelementptr i8, ptr %launch, i64 %offset
  store ptr %address, ptr %place
  %next = add i64 %n, 1
  %is_full = icmp eq i64 %next, %count
  br i1 %is_full, label %check, label %fill
check:
  %error = call ptr @PyErr_Occurred()
  %is_sound = icmp eq ptr %error, null
  br i1 %is_sound, label %run, label %raise
run:
  %thread = call ptr @PyEval_SaveThread()
  %outcome = call ptr @launch(ptr %launch, ptr %thread)
  call void @PyEval_RestoreThread(ptr %thread)
  %logs = ptrtoint ptr %outcome to i64
  switch i64 %logs, label %report [i64 0, label %return  i64 2, label %raise]
return:
  %none = extractvalue %Prepared %prepared, 0
  %nothing = call ptr @Py_NewRef(ptr %none)
  ret ptr %nothing
report:
  %take = extractvalue %Prepared %prepared, 1
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %take, ptr @one_address, i64 %logs)
  ret ptr %result
raise:
  ret ptr null
}

; Takes one array or more. Gives all their layouts as one bytes object, and then each one's address;
; or None, if one is not as `self` expects. A layout is the bits that matter, a shape and strides.
define ptr @read_layouts(ptr %self, ptr %objects, i64 %count) nounwind {
  %packed = call ptr @PyBytes_AsString(ptr %self)
  %expected = load %Expected, ptr %packed
  %header_bytes = extractvalue %Expected %expected, 1
  %array_type = extractvalue %Expected %expected, 2
  %words = extractvalue %Expected %expected, 3
  %address_mask = extractvalue %Expected %expected, 4
  %flag_mask = extractvalue %Expected %expected, 5
  %layouts = alloca i64, i64 %words
  %starts = alloca ptr, i64 %count
  br label %classify
classify:
  %n = phi i64 [0, %0], [%next, %copy]
  %layout = phi ptr [%layouts, %0], [%next_layout, %copy]
  %object_field = getelementptr ptr, ptr %objects, i64 %n
  %object = load ptr, ptr %object_field
  %body = getelementptr i8, ptr %object, i64 %header_bytes
  %type_field = getelementptr ptr, ptr %body, i64 -1
  %type = load ptr, ptr %type_field
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %compare, label %decline
compare:
  %kind_field = getelementptr %Expected, ptr %packed, i64 0, i32 6, i64 %n
  %kind = load {ptr, i64}, ptr %kind_field
  %wanted_dtype = extractvalue {ptr, i64} %kind, 0
  %wanted_rank = extractvalue {ptr, i64} %kind, 1
  %array = load %Array, ptr %body
  %dtype = extractvalue %Array %array, 5
  %equality = call i32 @PyObject_RichCompareBool(ptr %dtype, ptr %wanted_dtype, i32 2)
  switch i32 %equality, label %raise [i32 0, label %decline  i32 1, label %measure]
measure:
  %narrow_rank = extractvalue %Array %array, 1
  %rank = zext i32 %narrow_rank to i64
  %has_rank = icmp eq i64 %rank, %wanted_rank
  br i1 %has_rank, label %copy, label %decline
copy:
  %data = extractvalue %Array %array, 0
  %shape = extractvalue %Array %array, 2
  %strides = extractvalue %Array %array, 3
  %narrow_flags = extractvalue %Array %array, 6
  %start_field = getelementptr ptr, ptr %starts, i64 %n
  store ptr %data, ptr %start_field
  %address = ptrtoint ptr %data to i64
  %flags = zext i32 %narrow_flags to i64
  %address_bits = and i64 %address, %address_mask
  %flag_bits = and i64 %flags, %flag_mask
  %bits = or i64 %address_bits, %flag_bits
  store i64 %bits, ptr %layout
  %shape_copy = getelementptr i64, ptr %layout, i64 1
  %strides_copy = getelementptr i64, ptr %shape_copy, i64 %rank
  %next_layout = getelementptr i64, ptr %strides_copy, i64 %rank
  %axes_bytes = mul i64 %rank, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %shape_copy, ptr %shape, i64 %axes_bytes, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %strides_copy, ptr %strides, i64 %axes_bytes, i1 false)
  %next = add i64 %n, 1
  %is_last = icmp eq i64 %next, %count
  br i1 %is_last, label %gather, label %classify
gather:
  %length = add i64 %count, 1
  %tuple = call ptr @PyTuple_New(i64 %length)
  %has_tuple = icmp ne ptr %tuple, null
  br i1 %has_tuple, label %begin, label %raise
begin:
  %layout_bytes = mul i64 %words, 8
  %first = call ptr @PyBytes_FromStringAndSize(ptr %layouts, i64 %layout_bytes)
  br label %place
place:
  %position = phi i64 [0, %begin], [%next_position, %number]
  %item = phi ptr [%first, %begin], [%next_item, %number]
  %has_item = icmp ne ptr %item, null
  br i1 %has_item, label %set, label %raise
set:
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %position, ptr %item)
  %is_whole = icmp eq i64 %position, %count
  br i1 %is_whole, label %return, label %number
number:
  %kept_field = getelementptr ptr, ptr %starts, i64 %position
  %start = load ptr, ptr %kept_field
  %next_item = call ptr @PyLong_FromVoidPtr(ptr %start)
  %next_position = add i64 %position, 1
  br label %place
return:
  ret ptr %tuple
decline:
  %none = extractvalue %Expected %expected, 0
  %nothing = call ptr @Py_NewRef(ptr %none)
  ret ptr %nothing
raise:
  ret ptr null
}
