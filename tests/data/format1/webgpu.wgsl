@group(0) @binding(0) var<uniform> arguments: array<vec4<u32>, 6>;
@group(0) @binding(1) var<storage, read> binding1: array<u32>;
fn load_values_0(at: u32) -> u32 { return binding1[at]; }
@group(0) @binding(2) var<storage, read> binding2: array<u32>;
fn load_indices_1(at: u32) -> u32 { return binding2[at]; }
@group(0) @binding(3) var<storage, read_write> binding3: array<u32>;
fn store_out_2(at: u32, value: u32) { binding3[at] = value; }
@group(0) @binding(4) var<storage, read> binding4: array<u32>;
fn load_table_3(at: u32) -> u32 { return binding4[at]; }
@group(0) @binding(5) var<storage, read_write> binding5: array<atomic<u32>>;
fn atomic_load_log_4(at: u32) -> u32 { return atomicLoad(&binding5[at]); }
fn atomic_add_log_4(at: u32, value: u32) -> u32 { return atomicAdd(&binding5[at], value); }
fn store_log_4(at: u32, value: u32) { atomicStore(&binding5[at], value); }

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) unit_pos: u32, @builtin(workgroup_id) cube_pos: vec3<u32>, @builtin(num_workgroups) cube_count: vec3<u32>) {
  let v_5 = arguments[0][2];
  let v_6 = arguments[1][2];
  let v_7 = arguments[2][2];
  let v_8 = arguments[2][3];
  let scale_9 = bitcast<f32>(v_8);
  let v_10 = arguments[3][0];
  let units_11 = bitcast<i32>(v_10);
  let first_site_12 = arguments[4][2];
  let cubes_before_13 = arguments[4][3];
  let v_14 = arguments[0][0];
  let v_15 = arguments[1][0];
  let v_16 = arguments[2][0];
  let v_17 = arguments[3][2];
  let v_18 = arguments[4][0];
  let v_19 = cube_pos[0];
  let v_20 = v_19 + cubes_before_13;
  let v_21 = bitcast<i32>(v_20);
  let v_22 = v_21 * 256i;
  let v_23 = unit_pos;
  let v_24 = bitcast<i32>(v_23);
  let v_25 = v_22 + v_24;
  let v_26 = v_25 < units_11;
  if v_26 {
    // line 19
    let v_27 = v_25 == 0i;
    if v_27 {
      // line 20
      let v_28 = v_18 + 4u;
      let v_29 = v_28 >> u32(2u);
      let v_30 = atomic_load_log_4(v_29);
      let v_31 = v_30 <= 131072u;
      if v_31 {
        let v_32 = atomic_add_log_4(v_29, 2u);
        let v_33 = v_32 <= 131070u;
        if v_33 {
          let v_34 = v_32 * 2u;
          let v_35 = v_34 * 4u;
          let v_36 = v_18 + v_35;
          let v_37 = v_36 + 32784u;
          let v_38 = v_37 >> u32(2u);
          store_log_4(v_38, first_site_12);
          let v_39 = v_36 + 32792u;
          let v_40 = v_39 >> u32(2u);
          store_log_4(v_40, v_6);
        }
      }
    }
    // line 21
    let v_41 = bitcast<u32>(v_25);
    let v_42 = v_41 < v_6;
    let v_43 = !v_42;
    if v_43 {
      let v_44 = first_site_12 + 1u;
      let v_45 = v_18 >> u32(2u);
      let v_46 = atomic_load_log_4(v_45);
      let v_47 = v_46 <= 4096u;
      if v_47 {
        let v_48 = atomic_add_log_4(v_45, 3u);
        let v_49 = v_48 <= 4093u;
        if v_49 {
          let v_50 = v_48 * 2u;
          let v_51 = v_50 * 4u;
          let v_52 = v_18 + v_51;
          let v_53 = v_52 + 16u;
          let v_54 = v_53 >> u32(2u);
          store_log_4(v_54, v_44);
          let v_55 = bitcast<u32>(v_41);
          let v_56 = v_52 + 24u;
          let v_57 = v_56 >> u32(2u);
          store_log_4(v_57, v_55);
          let v_58 = v_52 + 32u;
          let v_59 = v_58 >> u32(2u);
          store_log_4(v_59, v_6);
        }
      }
    }
    var v_60: u32;
    if v_42 {
      let v_61 = v_41 * 4u;
      let v_62 = v_15 + v_61;
      let v_63 = v_62 >> u32(2u);
      let v_64 = load_indices_1(v_63);
      v_60 = v_64;
    }
    else {
      v_60 = 0u;
    }
    let v_65 = bitcast<i32>(v_60);
    let v_66 = bitcast<i32>(v_65);
    let v_67 = bitcast<u32>(v_66);
    let v_68 = v_67 < v_5;
    let v_69 = !v_68;
    if v_69 {
      let v_70 = first_site_12 + 2u;
      let v_71 = v_18 >> u32(2u);
      let v_72 = atomic_load_log_4(v_71);
      let v_73 = v_72 <= 4096u;
      if v_73 {
        let v_74 = atomic_add_log_4(v_71, 3u);
        let v_75 = v_74 <= 4093u;
        if v_75 {
          let v_76 = v_74 * 2u;
          let v_77 = v_76 * 4u;
          let v_78 = v_18 + v_77;
          let v_79 = v_78 + 16u;
          let v_80 = v_79 >> u32(2u);
          store_log_4(v_80, v_70);
          let v_81 = bitcast<u32>(v_67);
          let v_82 = v_78 + 24u;
          let v_83 = v_82 >> u32(2u);
          store_log_4(v_83, v_81);
          let v_84 = v_78 + 32u;
          let v_85 = v_84 >> u32(2u);
          store_log_4(v_85, v_5);
        }
      }
    }
    var v_86: u32;
    if v_68 {
      let v_87 = v_67 * 4u;
      let v_88 = v_14 + v_87;
      let v_89 = v_88 >> u32(2u);
      let v_90 = load_values_0(v_89);
      v_86 = v_90;
    }
    else {
      v_86 = 0u;
    }
    let v_91 = bitcast<f32>(v_86);
    let v_92 = scale_9 * v_91;
    let v_93 = v_25 & 3i;
    let v_94 = bitcast<u32>(v_93);
    let v_95 = v_94 * 4u;
    let v_96 = v_17 + v_95;
    let v_97 = v_96 >> u32(2u);
    let v_98 = load_table_3(v_97);
    let v_99 = bitcast<f32>(v_98);
    let v_100 = v_92 * v_99;
    let v_101 = v_41 < v_7;
    let v_102 = !v_101;
    if v_102 {
      let v_103 = first_site_12 + 3u;
      let v_104 = v_18 >> u32(2u);
      let v_105 = atomic_load_log_4(v_104);
      let v_106 = v_105 <= 4096u;
      if v_106 {
        let v_107 = atomic_add_log_4(v_104, 3u);
        let v_108 = v_107 <= 4093u;
        if v_108 {
          let v_109 = v_107 * 2u;
          let v_110 = v_109 * 4u;
          let v_111 = v_18 + v_110;
          let v_112 = v_111 + 16u;
          let v_113 = v_112 >> u32(2u);
          store_log_4(v_113, v_103);
          let v_114 = bitcast<u32>(v_41);
          let v_115 = v_111 + 24u;
          let v_116 = v_115 >> u32(2u);
          store_log_4(v_116, v_114);
          let v_117 = v_111 + 32u;
          let v_118 = v_117 >> u32(2u);
          store_log_4(v_118, v_7);
        }
      }
    }
    if v_101 {
      let v_119 = bitcast<u32>(v_100);
      let v_120 = v_41 * 4u;
      let v_121 = v_16 + v_120;
      let v_122 = v_121 >> u32(2u);
      store_out_2(v_122, v_119);
    }
  }
}
