//! What a device is and can do, in the transport's terms.

use std::io;

use rdma_sys::{ibv_atomic_cap, ibv_device_attr, ibv_device_cap_flags, ibv_port_state};

use super::ffi::Device;
use super::place::Place;
use crate::transport::{Description, Limits, Port};

/// What is left of InfiniBand's three messages, once rdma_cm has taken its part of the first.
const CONNECT_PRIVATE_DATA: u32 = 56;
const ACCEPT_PRIVATE_DATA: u32 = 196;
const REJECT_PRIVATE_DATA: u32 = 148;

/// What the reference puts before the private data of a rejection.
pub const REJECT_PREFIX: [u8; 4] = [2, 0, 2, 0];

/// Work that does not fit the device waits in software, so its depths are only a floor.
const LEAST_QUEUE_DEPTH: u32 = 1 << 16;
/// An EVD's length is nothing to the device.
const LEAST_QUEUE_LENGTH: u32 = 1 << 20;

pub fn describe(
    device: &Device,
    attributes: &ibv_device_attr,
    place: &Place,
) -> io::Result<Description> {
    let (port, gid) = device.port(place.port.number)?;
    let can = |flags: ibv_device_cap_flags| attributes.device_cap_flags & flags.0 != 0;
    let has_windows = |flags| attributes.max_mw > 0 && can(flags);
    let has_zone_windows = has_windows(ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW);
    let has_endpoint_windows = has_windows(
        ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A
            | ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B,
    );
    let mut limits = limits(attributes, port.max_msg_sz);
    if !has_zone_windows && !has_endpoint_windows {
        limits.windows = 0;
    }
    Ok(Description {
        transport: "verbs",
        device: place.port.device.clone(),
        vendor: format!("{:#08x}", attributes.vendor_id),
        hardware_version: (attributes.hw_ver, 0),
        firmware_version: firmware_version(attributes),
        address: place.addresses[0],
        port: Port {
            number: place.port.number,
            is_active: port.state >= ibv_port_state::IBV_PORT_ACTIVE,
            mtu: 128 << port.active_mtu.clamp(1, 5),
            node_guid: u64::from_be(attributes.node_guid),
            gid,
        },
        limits,
        has_atomics: attributes.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE,
        has_immediate_data: !device.is_iwarp(),
        has_invalidate: can(ibv_device_cap_flags::IBV_DEVICE_MEM_MGT_EXTENSIONS),
        has_zone_windows,
        has_endpoint_windows,
        is_software: false,
    })
}

fn limits(device: &ibv_device_attr, message_size: u32) -> Limits {
    let count = |value: i32| value.max(0) as u32;
    // rdma_cm carries these in a byte, whose largest value it keeps for itself.
    let reads = |value| count(value).min(254);
    Limits {
        endpoints: count(device.max_qp),
        queue_depth: count(device.max_qp_wr).max(LEAST_QUEUE_DEPTH),
        reads_in: reads(device.max_qp_rd_atom),
        reads_out: reads(device.max_qp_init_rd_atom),
        queues: count(device.max_cq),
        queue_length: count(device.max_cqe).max(LEAST_QUEUE_LENGTH),
        segments: count(device.max_sge),
        read_segments: count(device.max_sge_rd.min(device.max_sge)).max(1),
        zones: count(device.max_pd),
        regions: count(device.max_mr),
        region_size: device.max_mr_size,
        message_size: if message_size == 0 {
            1 << 30
        } else {
            message_size
        },
        // Binding again takes a second window for a moment.
        windows: count(device.max_mw) / 2,
        shared_queues: count(device.max_srq),
        // All of its receives may complete on one queue.
        shared_queue_depth: count(device.max_srq_wr.min(device.max_cqe)),
        shared_queue_segments: count(device.max_srq_sge),
        connect_private_data: CONNECT_PRIVATE_DATA,
        accept_private_data: ACCEPT_PRIVATE_DATA,
        reject_private_data: REJECT_PRIVATE_DATA - REJECT_PREFIX.len() as u32,
    }
}

/// The first two numbers of a text such as "16.35.2000".
fn firmware_version(device: &ibv_device_attr) -> (u32, u32) {
    let bytes = device.fw_ver.map(|letter| letter.to_ne_bytes()[0]);
    let text = String::from_utf8_lossy(&bytes);
    let mut numbers = text
        .split(['.', '\0'])
        .map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
