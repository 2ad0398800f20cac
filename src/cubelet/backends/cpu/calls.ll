; Builtin functions for Python, since a call through ctypes costs more than a small kernel.

declare ptr @PyBytes_AsString(ptr)
declare ptr @PyLong_FromVoidPtr(ptr)

; What NumPy's ABI puts after an array's object header.
%Array = type {
  ptr,  ; 0 data
  i32,  ; 1 rank
  ptr,  ; 2 shape
  ptr,  ; 3 strides
  ptr,  ; 4 base
  ptr,  ; 5 dtype
  i32   ; 6 flags
}
; What pool.py packs to say which arrays it wants.
%Wanted = type {
  i64,  ; 0 bytes of an object's header, which ends with its type
  ptr,  ; 1 type
  ptr,  ; 2 dtype
  i32,  ; 3 rank
  i32,  ; 4 flags that must be set
  i64   ; 5 the size is below this
}

; Takes a packed %Launch, and runs it without the GIL.
define ptr @launch_from_python(ptr %self, ptr %packed) nounwind {
  %launch = call ptr @PyBytes_AsString(ptr %packed)
  %thread = call ptr @PyEval_SaveThread()
  %outcome = call ptr @launch(ptr %launch, ptr %thread)
  call void @PyEval_RestoreThread(ptr %thread)
  %has_raised = icmp eq ptr %outcome, inttoptr (i64 2 to ptr)
  br i1 %has_raised, label %raise, label %return
raise:
  ret ptr null
return:
  %result = call ptr @PyLong_FromVoidPtr(ptr %outcome)
  ret ptr %result
}

; The address of an array that is as `self` wants it, or 0.
define ptr @read_array(ptr %self, ptr %object) nounwind {
  %packed = call ptr @PyBytes_AsString(ptr %self)
  %wanted = load %Wanted, ptr %packed, align 1
  %header_bytes = extractvalue %Wanted %wanted, 0
  %body = getelementptr i8, ptr %object, i64 %header_bytes
  %type_field = getelementptr ptr, ptr %body, i64 -1
  %type = load ptr, ptr %type_field
  %wanted_type = extractvalue %Wanted %wanted, 1
  %is_array = icmp eq ptr %type, %wanted_type
  br i1 %is_array, label %compare, label %return
compare:
  %array = load %Array, ptr %body
  %data = extractvalue %Array %array, 0
  %rank = extractvalue %Array %array, 1
  %shape = extractvalue %Array %array, 2
  %dtype = extractvalue %Array %array, 5
  %flags = extractvalue %Array %array, 6
  %wanted_dtype = extractvalue %Wanted %wanted, 2
  %wanted_rank = extractvalue %Wanted %wanted, 3
  %wanted_flags = extractvalue %Wanted %wanted, 4
  %limit = extractvalue %Wanted %wanted, 5
  %set_flags = and i32 %flags, %wanted_flags
  %has_dtype = icmp eq ptr %dtype, %wanted_dtype
  %has_rank = icmp eq i32 %rank, %wanted_rank
  %has_flags = icmp eq i32 %set_flags, %wanted_flags
  %has_kind = and i1 %has_dtype, %has_rank
  %is_alike = and i1 %has_kind, %has_flags
  br i1 %is_alike, label %multiply, label %return
multiply:
  %axis = phi i32 [0, %compare], [%next_axis, %multiply]
  %size_before = phi i64 [1, %compare], [%size, %multiply]
  %extent_field = getelementptr i64, ptr %shape, i32 %axis
  %extent = load i64, ptr %extent_field
  %size = mul i64 %size_before, %extent
  %next_axis = add i32 %axis, 1
  %is_last = icmp eq i32 %next_axis, %rank
  br i1 %is_last, label %measure, label %multiply
measure:
  %is_small = icmp ult i64 %size, %limit
  %has_elements = icmp ne i64 %size, 0
  %fits = and i1 %is_small, %has_elements
  %if_it_fits = select i1 %fits, ptr %data, ptr null
  br label %return
return:
  %address = phi ptr [null, %0], [null, %compare], [%if_it_fits, %measure]
  %result = call ptr @PyLong_FromVoidPtr(ptr %address)
  ret ptr %result
}
